//! Breaks ties by reading the object from the provider, and planning the event again with that.

use std::{collections::HashMap, sync::Arc, time::Duration};

use envelope::{EffectKey, Envelope, Key};
use futures_util::future::join_all;
use jiff::Timestamp;
use ledger::{
    Error,
    effect::{Caution, queue, transact_with},
    manifest,
};
use machine::{Answer, Command, Reading, Status};
use provider_api::Api;

use super::{POLL, Runtime, Taken};

pub(super) struct Reader {
    /// By the source's name in keys.
    pub apis: HashMap<String, Api>,
    /// Only a process with the rules on record may plan.
    pub rules_hash: Key,
}

impl Reader {
    /// Reads for the tied actions that are due, and gives how long to wait.
    pub async fn step(&self, runtime: &Runtime) -> Result<Duration, Error> {
        let (mut turn, keys) = match runtime.take(Status::Held, 4, Command::AskProvider).await? {
            Taken::Nothing { wait } => return Ok(wait),
            Taken::Some(turn, keys) => (turn, keys),
        };
        if manifest::current(&mut turn.tx).await?.rules_hash != self.rules_hash {
            return Ok(POLL);
        }
        let mut asked = Vec::new();
        for (key, answer) in keys.into_iter().zip(std::mem::take(&mut turn.answers)) {
            if let Ok(Answer::Asking(version)) = answer {
                asked.push((key, version, queue::envelope(&mut turn.tx, key).await?));
            }
        }
        turn.commit().await?;

        let read =
            async |(key, version, event)| self.record(runtime, key, self.read(runtime, event, version).await).await;
        join_all(asked.into_iter().map(read)).await.into_iter().collect::<Result<(), _>>()?;
        Ok(Duration::ZERO)
    }

    async fn read(&self, runtime: &Runtime, event: Option<Envelope>, version: u64) -> Reading {
        let Some((api, event)) = event.and_then(|event| Some((self.apis.get(&event.source)?, event))) else {
            return Reading::Failed { detail: "its source has no `api.key`".into(), may_pass: false };
        };
        match api.refresh(&event).await {
            Ok(current) => {
                let planned = runtime.planner.plan(&current).unwrap_or_default();
                Reading::Read { offer: planned.offer(Arc::new(event), None), version }
            }
            Err(error) => Reading::Failed { detail: error.into(), may_pass: true },
        }
    }

    /// If the rules have changed during the read, this fails. A process with the new rules then reads again.
    async fn record(&self, runtime: &Runtime, key: EffectKey, reading: Reading) -> Result<(), Error> {
        let caution = Caution { rules_hash: Some(self.rules_hash), ..Caution::default() };
        let (_, slice) = ledger::retry_races(|| async {
            let (tx, commands) = (runtime.ledger.begin().await?, vec![Command::ProviderRead(key, reading.clone())]);
            transact_with(tx, commands, &runtime.policy, Timestamp::now(), caution).await?.commit().await
        })
        .await?;
        runtime.report(&slice).await;
        Ok(())
    }
}
