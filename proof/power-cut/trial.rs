//! One trial: traffic and power cuts, then rest, then the verdict.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use hooklatch_proof::{Expected, Verdict, judge, verdict_table};
use local::Tools;
use tokio::time::sleep;

use crate::{
    guest::{Guest, Syncs},
    sender::{Invoice, Sender},
    system::System,
};

/// How long the system may go without getting any further.
const PATIENCE: Duration = Duration::from_secs(120);

/// How many events are sent after a boot to see that everything works.
const WARM_UP: u64 = 100;

type Verdicts = BTreeMap<&'static str, Verdict>;

pub struct Trial {
    pub syncs: Syncs,
    pub cuts: u64,
    /// The fewest that are accepted between a boot and the next cut.
    pub events: u64,
}

impl Trial {
    /// `folder` is emptied first, and then has the guest's disk, every log, and the list of accepted events.
    pub async fn run(&self, program: &Path, folder: &Path) -> anyhow::Result<Verdicts> {
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder)?;
        println!("\nSyncs: {:?}", self.syncs);
        let (tools, started) = (Tools::from_env()?, Instant::now());
        let mut guest = Guest::new(&tools, folder, self.syncs)?;
        guest.boot().await?;
        let mut system = System::start(program, &tools, folder, &guest).await?;
        await_rest(&mut system).await?;

        let sender = Sender::default();
        let sent = tokio::try_join!(sender.run(system.ingress_port), self.disturb(&mut guest, &mut system, &sender));
        let accepted = Vec::from_iter(sender.accepted.take());
        fs::write(folder.join("accepted"), String::from_iter(accepted.iter().map(|invoice| invoice.event() + "\n")))?;
        sent?;
        await_rest(&mut system).await?;

        let verdicts = examine(&system, &accepted).await?;
        println!(
            "{} events answered 200, {} sent again after that, {} attempts refused, {:.0} s\n{}\n{}",
            accepted.len(),
            sender.repeated.get(),
            sender.refused.get(),
            started.elapsed().as_secs_f64(),
            verdict_table(&verdicts),
            system.status().await?
        );
        Ok(verdicts)
    }

    /// Makes the cuts, proves that each struck, and then stops the traffic.
    async fn disturb(&self, guest: &mut Guest, system: &mut System, sender: &Sender) -> anyhow::Result<()> {
        for cut in 1..=self.cuts {
            await_work(system, sender).await?;
            let goal = sender.count() + self.events;
            sender.allow(u64::MAX);
            await_accepted(system, sender, goal).await?;
            sleep(Duration::from_millis(rand::random_range(0..1000))).await;
            while sender.in_flight.get() == 0 {
                sleep(Duration::from_millis(1)).await;
            }
            // The sender shares this task, so these numbers cannot change before the guest is dead.
            let (accepted, in_flight, refused) = (sender.count(), sender.in_flight.get(), sender.refused.get());
            guest.cut_power()?;
            sender.allow(0);
            let dark = Instant::now();
            guest.boot().await.with_context(|| format!("the guest did not come back from cut {cut}"))?;
            ensure!(guest.recoveries() == cut, "PostgreSQL did not log a crash recovery after cut {cut}");
            ensure!(sender.refused.get() > refused, "no request failed because of cut {cut}");
            println!(
                "Cut {cut} came after {accepted} events, with {in_flight} requests in flight. \
                 PostgreSQL recovered, and the guest was back in {:.0} s.",
                dark.elapsed().as_secs_f64()
            );
        }
        await_work(system, sender).await?;
        sender.stop();
        Ok(())
    }
}

/// Sends a few events, and waits until ingress and both effects are at work, so that the next cut strikes them all.
/// Full traffic would meanwhile pile up a backlog that an emulated guest needs many minutes for.
async fn await_work(system: &mut System, sender: &Sender) -> anyhow::Result<()> {
    let (credits, mails) = (system.credits().await?.len(), system.mails().await?.len());
    let goal = sender.count() + WARM_UP;
    sender.allow(WARM_UP);
    await_accepted(system, sender, goal).await?;
    wait_until(system, async |system| {
        ensure!(system.mails().await?.len() > mails, "no mail has been sent since the boot");
        ensure!(system.credits().await?.len() > credits, "no credit has been written since the boot");
        Ok(())
    })
    .await
}

async fn await_accepted(system: &mut System, sender: &Sender, goal: u64) -> anyhow::Result<()> {
    wait_until(system, async |_| {
        ensure!(sender.count() >= goal, "ingress has accepted {} events of {goal}", sender.count());
        Ok(())
    })
    .await
}

/// Rest has to be seen twice, as one look reads several ledgers and the broker at different moments.
async fn await_rest(system: &mut System) -> anyhow::Result<()> {
    wait_until(system, async |system| {
        system.ensure_rest().await?;
        sleep(Duration::from_secs(1)).await;
        system.ensure_rest().await
    })
    .await
}

/// Fails if a service ends, or if `condition` gives the same error for longer than `PATIENCE`.
async fn wait_until(system: &mut System, condition: impl AsyncFn(&System) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let (mut last, mut moved) = (String::new(), Instant::now());
    loop {
        let outcome = condition(system).await;
        system.ensure_alive()?;
        match outcome.map_err(|error| error.to_string()) {
            Ok(()) => return Ok(()),
            Err(left) if left != last => (last, moved) = (left, Instant::now()),
            Err(_) => ensure!(moved.elapsed() < PATIENCE, "the system is stuck: {last}\n{}", system.status().await?),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn examine(system: &System, accepted: &[Invoice]) -> anyhow::Result<Verdicts> {
    let amount = |invoice: &Invoice| (invoice.id(), HashSet::from([invoice.0.to_string()]));
    let events = Expected::from_iter(accepted.iter().map(|invoice| (invoice.event(), HashSet::from([String::new()]))));
    let credits = Expected::from_iter(accepted.iter().map(amount));
    let mails = Expected::from_iter(accepted.iter().filter(|invoice| invoice.has_receipt()).map(amount));

    // Only mail cannot be repeated safely, so only there may the ledger say that it does not know.
    let mut failed = system.failed_mails().await?;
    failed.iter_mut().for_each(|(id, _)| *id = id.replace("evt_", "in_"));
    let listed = |wanted: &str| -> HashSet<&str> {
        failed.iter().filter(|(_, state)| state == wanted).map(|(invoice, _)| invoice.as_str()).collect()
    };
    let none = HashSet::new();
    Ok(Verdicts::from([
        ("inbox", judge(&events, &system.inbox().await?, &none, &none)),
        ("credits", judge(&credits, &system.credits().await?, &none, &none)),
        ("mail", judge(&mails, &system.mails().await?, &listed("unknown"), &listed("dead"))),
    ]))
}
