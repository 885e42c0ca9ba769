//! Bounds the bytes of all requests in flight.
//!
//! A request pays for bytes as they arrive, not for the length that it announces, so a client cannot hold memory
//! without sending it. Large bodies may fill only part of the budget and small ones are free, so that a flood of
//! uploads leaves room for ordinary events.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Bounded by the number of connections instead.
const FREE: usize = 16 << 10;
const LARGE: usize = 1 << 20;

pub(crate) struct Budget {
    total: usize,
    used: AtomicUsize,
}

/// One request's share. Dropping it gives the bytes back.
pub(crate) struct Share<'a> {
    budget: &'a Budget,
    size: usize,
}

impl Budget {
    pub fn new(total: usize) -> Self {
        Self { total, used: AtomicUsize::new(0) }
    }

    pub fn share(&self) -> Share<'_> {
        Share { budget: self, size: 0 }
    }
}

impl Share<'_> {
    /// Whether there is room for `more` bytes.
    pub fn grow(&mut self, more: usize) -> bool {
        let Budget { total, used } = self.budget;
        let (size, paid) = (self.size + more, self.size.saturating_sub(FREE));
        let cost = size.saturating_sub(FREE) - paid;
        let ceiling = if size > LARGE { total / 5 * 3 } else { *total };
        // A request that is alone always fits, or a small budget would refuse a large event for ever.
        let fits = |used: usize| (used == paid || used + cost <= ceiling).then_some(used + cost);
        let granted = cost == 0 || used.fetch_update(Relaxed, Relaxed, fits).is_ok();
        if granted {
            self.size = size;
        }
        granted
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.size.saturating_sub(FREE), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_leave_room_for_smaller_ones() {
        let budget = Budget::new(10 * LARGE);
        let mut first = budget.share();
        assert!(first.grow(5 * LARGE));
        assert!(!budget.share().grow(2 * LARGE));

        let medium: Vec<_> =
            (0..9).map(|_| budget.share()).filter_map(|mut share| share.grow(LARGE).then_some(share)).collect();
        assert_eq!(medium.len(), 5);
        assert!(budget.share().grow(FREE));

        drop((first, medium));
        assert!(budget.share().grow(25 * LARGE));
    }
}
