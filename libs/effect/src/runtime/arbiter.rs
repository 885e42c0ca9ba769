//! Settles ties by reading the object from the provider, and planning the event again with that.
//!
//! A read counts only if the resource's heads are still as they were before it began. So a reader that stalls cannot
//! overwrite one that read later: it finds the heads changed, and reads again.

use std::{collections::HashMap, sync::Arc, time::Duration};

use envelope::Envelope;
use futures_util::future::join_all;
use jiff::Timestamp;
use ledger::{
    Error,
    effect::{Action, Content, Heads, State, actions, resources},
};
use provider_api::Api;

use super::{Runtime, until};
use crate::planner::Plan;

/// How long a reader has an action to itself.
const LEASE: Duration = Duration::from_secs(30);

pub(super) struct Arbiter {
    /// By the source's name in keys.
    pub apis: HashMap<String, Api>,
    pub planner: Arc<dyn Plan>,
}

impl Arbiter {
    /// Reads for the tied actions that are due, and gives how long to wait.
    pub async fn step(&self, runtime: &Runtime) -> Result<Duration, Error> {
        let (mut tx, now) = (runtime.ledger.begin().await?, Timestamp::now());
        let mut due = actions::due(&mut tx, State::Held, 4, now).await?;
        if due.is_empty() {
            return Ok(until(actions::next_due(&mut tx, State::Held).await?));
        }
        let mut events = Vec::new();
        for action in &mut due {
            action.due_at = Some(now + LEASE);
            events.push(actions::envelope(&mut tx, action.key).await?);
        }
        actions::update(&mut tx, &due).await?;
        let heads = resources::read(&mut tx, &due).await?;
        tx.commit().await?;

        let settle = async |(action, event): (&Action, Option<Envelope>)| {
            let before = action.resource.and_then(|resource| heads.get(&resource));
            self.settle(runtime, action, before, self.read(action, event).await).await
        };
        join_all(due.iter().zip(events).map(settle)).await.into_iter().collect::<Result<(), _>>()?;
        Ok(Duration::ZERO)
    }

    /// The action's content for the provider's current state. The error says why not, and whether to ask again.
    async fn read(&self, action: &Action, event: Option<Envelope>) -> Result<Content, (String, bool)> {
        let api = event.as_ref().and_then(|event| self.apis.get(&event.source)).zip(event.as_ref());
        let (api, event) = api.ok_or_else(|| ("its source has no `api.key`".to_owned(), false))?;
        let current = api.refresh(event).await.map_err(|error| (error, true))?;
        let mut planned = self.planner.plan(&current, Timestamp::now()).unwrap_or_default().into_iter();
        let same = planned.find(|planned| (planned.key, planned.resource) == (action.key, action.resource));
        same.map(|same| same.content)
            .ok_or_else(|| ("the rule makes no such action of the object as it is now".to_owned(), false))
    }

    async fn settle(
        &self,
        runtime: &Runtime,
        asked: &Action,
        before: Option<&Heads>,
        read: Result<Content, (String, bool)>,
    ) -> Result<(), Error> {
        let (mut tx, now) = (runtime.ledger.begin().await?, Timestamp::now());
        let Some((resource, mut heads)) =
            resources::lock(&mut tx, std::slice::from_ref(asked)).await?.into_iter().next()
        else {
            return Ok(());
        };
        let Some(mut action) = actions::lock(&mut tx, asked.key).await?.filter(|action| action.state == State::Held)
        else {
            return Ok(());
        };
        match read {
            Ok(_) if before != Some(&heads) => action.due_at = Some(now),
            Ok(content) => {
                action.content = Content { hold_after: action.content.hold_after, ..content };
                action.prevail(&mut heads, now);
                heads.mark_read(action.key);
                actions::replace_content(&mut tx, &action).await?;
                resources::save(&mut tx, &[(resource, &heads)], now).await?;
            }
            Err((why, may_pass)) => {
                let tie = action
                    .reason
                    .as_deref()
                    .and_then(|reason| reason.split("; the provider").next())
                    .unwrap_or_default();
                action.reason = Some(format!("{tie}; the provider was not read: {why}"));
                let goes_on = may_pass && now < action.created_at + runtime.retries.policy.retry_for;
                action.due_at = goes_on.then(|| runtime.retries.recheck(action.created_at, now));
            }
        }
        actions::update(&mut tx, &[action]).await?;
        tx.commit().await?;
        runtime.wake.notify_one();
        Ok(())
    }
}
