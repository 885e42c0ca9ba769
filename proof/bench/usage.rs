//! What processes have used, from Linux's `/proc`.

use std::{fs, pin::pin, time::Duration};

use hooklatch_proof::children;

/// `/proc` counts in hundredths of a second on every architecture that Linux still has.
const TICKS: f64 = 100.0;

/// The CPU seconds of a process and its descendants, those that have ended too.
pub fn cpu(process: u32) -> f64 {
    own_cpu(process, 4) + children(process).into_iter().map(cpu).sum::<f64>()
}

/// Those of the sender, without the servers that it started.
pub fn sender_cpu() -> f64 {
    own_cpu(std::process::id(), 2)
}

/// The highest memory of some processes and their descendants together, in MiB, while `work` runs. It is their
/// proportional set size, in which a page that they share counts once.
pub async fn peak_memory<T, const N: usize>(groups: [Vec<u32>; N], work: impl Future<Output = T>) -> (T, [f64; N]) {
    let families = groups.map(|group| {
        Vec::from_iter(group.into_iter().flat_map(|process| children(process).into_iter().chain([process])))
    });
    let (mut peaks, mut work) = ([0.0_f64; N], pin!(work));
    loop {
        for (peak, family) in peaks.iter_mut().zip(&families) {
            *peak = peak.max(family.iter().map(|process| memory(*process)).sum());
        }
        if let Ok(result) = tokio::time::timeout(Duration::from_secs(1), &mut work).await {
            return (result, peaks);
        }
    }
}

fn memory(process: u32) -> f64 {
    let totals = fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap_or_default();
    let size = totals.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok());
    size.unwrap_or(0.0) / 1024.0
}

/// Adds the first `fields` of user time, system time, and the same of children that have ended.
fn own_cpu(process: u32, fields: usize) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(fields);
    times.filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>() / TICKS
}
