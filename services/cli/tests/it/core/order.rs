use futures_util::future::join_all;
use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use serde_json::json;

use crate::rig::{stripe::*, *};

const NONE: [&str; 0] = [];

#[tokio::test]
async fn case_04_an_older_state_is_stale() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    let trial = subscription("evt_0", "created", 50, "cus_1/sub_1", "trialing");
    let (older, newer) = (
        subscription("evt_1", "updated", 100, "cus_1/sub_1", "active"),
        subscription("evt_2", "updated", 200, "cus_1/sub_1", "unpaid"),
    );
    rig.in_turn(&all, "access", &[&trial, &newer, &older]).await;

    assert_eq!(all.features("billing", "cus_1").await, NONE);
    assert_eq!(rig.states("access").await, ["evt_0|done|", "evt_1|stale|the event evt_2 is newer", "evt_2|done|"]);
    let changes = "select change -> 'before' ->> 'status', change -> 'after' ->> 'status' from @access.actions where state = 'done' order by 2";
    assert_eq!(rig.sql(changes).await, ["|trialing", "trialing|unpaid"]);
}

#[tokio::test]
async fn case_20_created_and_updated_in_one_second_end_active() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    for (customer, order) in [("cus_1", [0, 1]), ("cus_2", [1, 0])] {
        let event = |change, status| {
            subscription(&format!("evt_{customer}_{change}"), change, 100, &format!("{customer}/sub"), status)
        };
        let events = [event("created", "incomplete"), event("updated", "active")];
        rig.in_turn(&all, "access", &order.map(|index| &events[index])).await;
        assert_eq!(all.features("billing", customer).await, ["pro"]);
    }
}

#[tokio::test]
async fn case_23_access_stays_until_both_subscriptions_end() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    let start = |id, which| subscription(id, "created", 100, which, "active");
    let end = |id, which| subscription(id, "deleted", 200, which, "canceled");
    rig.in_turn(&all, "access", &[&start("evt_1", "cus_1/a"), &start("evt_2", "cus_1/b"), &end("evt_3", "cus_1/a")])
        .await;
    assert_eq!(all.features("billing", "cus_1").await, ["pro"]);
    rig.in_turn(&all, "access", &[&end("evt_4", "cus_1/b")]).await;
    assert_eq!(all.features("billing", "cus_1").await, NONE);
}

#[tokio::test]
async fn a_tie_is_held_until_a_newer_event_settles_it() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    let update = |id, time, status| subscription(id, "updated", time, "cus_1/sub_1", status);
    rig.in_turn(&all, "access", &[&update("evt_1", 100, "active"), &update("evt_2", 100, "unpaid")]).await;
    assert_eq!(rig.states("access").await[1], "evt_2|held|the event evt_1 has the same position and another state");

    rig.in_turn(&all, "access", &[&update("evt_3", 101, "active")]).await;
    assert_eq!(rig.states("access").await[1], "evt_2|stale|the event evt_3 is newer");
    assert_eq!(all.features("billing", "cus_1").await, ["pro"]);
}

#[tokio::test]
async fn each_crm_field_ends_at_its_newest_event() {
    let rig = Rig::new(&[BILLING, CONTACTS]).await;
    let all = rig.serve("all").await;
    let update = |id, time, object| event(id, "customer.updated", time, object);
    let newer = update("evt_2", 200, json!({ "id": "cus_1", "email": "new@example.com" }));
    let older =
        update("evt_1", 100, json!({ "id": "cus_1", "email": "old@example.com", "name": "'; drop table records; --" }));
    rig.in_turn(&all, "contacts", &[&newer, &older]).await;
    let record = "select fields ->> 'stripe_id', fields ->> 'email', fields ->> 'name' from @contacts.records";
    assert_eq!(rig.sql(record).await, ["cus_1|new@example.com|'; drop table records; --"]);

    rig.in_turn(
        &all,
        "contacts",
        &[&update("evt_3", 300, json!({ "id": "cus_1", "email": "new@example.com", "name": null }))],
    )
    .await;
    assert_eq!(rig.sql(record).await, ["cus_1|new@example.com|"]);
}

/// A change, its time, the status and the price.
type Step = (&'static str, i64, &'static str, &'static str);

/// A subscription's life, and the features that it should end with.
fn life(random: &mut StdRng) -> (Vec<Step>, Vec<&'static str>) {
    let (mut time, mut life) = (1000, Vec::new());
    for step in 0..random.random_range(1..7) {
        // The first update may share the creation's second. Two updates in one second would be a tie.
        time += random.random_range(if step == 1 { 0..2 } else { 1..3 });
        let status =
            *["incomplete", "trialing", "active", "active", "past_due", "unpaid", "paused"].choose(random).unwrap();
        life.push((
            if step == 0 { "created" } else { "updated" },
            time,
            status,
            *["price_pro", "price_team"].choose(random).unwrap(),
        ));
    }
    let features = match *life.last().unwrap() {
        (_, _, "trialing" | "active" | "past_due", "price_pro") => vec!["pro"],
        (_, _, "trialing" | "active" | "past_due", _) => vec!["pro", "team"],
        _ => Vec::new(),
    };
    if random.random_bool(0.3) {
        // Stamped anywhere, even before other events.
        life.push(("deleted", random.random_range(1000..=time + 1), "canceled", "price_pro"));
        return (life, Vec::new());
    }
    (life, features)
}

#[tokio::test]
async fn any_order_and_repetition_of_a_subscriptions_events_ends_in_the_same_access() {
    const SEED: u64 = 20_261_231;
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let (all, _rival) = (rig.serve("all").await, rig.serve("effect access").await);
    let mut random = StdRng::seed_from_u64(SEED);

    let mut customers = Vec::new();
    for number in 0..40 {
        let (life, features) = life(&mut random);
        for order in 0..5 {
            let customer = format!("cus_{number}_{order}");
            let mut deliveries = Vec::new();
            for (step, (change, time, status, price)) in life.iter().enumerate() {
                let event =
                    subscription(&format!("evt_{customer}_{step}"), change, *time, &format!("{customer}/sub"), status);
                deliveries.extend(vec![event.to_string().replace("price_pro", price); random.random_range(1..4)]);
            }
            deliveries.shuffle(&mut random);
            customers.push((customer, deliveries, features.clone()));
        }
    }
    for group in customers.chunks(10) {
        join_all(group.iter().map(async |(_, deliveries, _)| {
            for event in deliveries {
                all.deliver(event).await;
            }
        }))
        .await;
    }
    rig.settle(&["access"]).await;

    for (customer, deliveries, features) in &customers {
        assert_eq!(&all.features("billing", customer).await, features, "seed {SEED}: {deliveries:#?}");
    }
    assert_eq!(rig.sql("select distinct state from @access.actions order by 1").await, ["done", "stale"]);
}
