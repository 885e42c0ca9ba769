//! Stripe's events and signature, written apart from the code under test.

use ring::hmac;
use serde_json::{Value, json};

pub const SECRET: &str = "whsec_test_do_not_log";

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

pub fn signature(secret: &str, time: i64, body: &[u8]) -> String {
    let signed = [format!("{time}.").as_bytes(), body].concat();
    format!("t={time},v1={}", hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), &signed)))
}

pub fn event(id: &str, kind: &str, created: i64, object: Value) -> Value {
    json!({ "id": id, "object": "event", "type": kind, "created": created, "livemode": true, "pending_webhooks": 2, "data": { "object": object } })
}

pub fn invoice_paid(id: &str, invoice: &str) -> Value {
    let invoice = json!({ "id": invoice, "customer": "cus_1", "customer_email": "buyer@example.com", "amount_paid": 1500, "currency": "usd" });
    event(id, "invoice.paid", now(), invoice)
}

pub fn customer(id: &str, created: i64, customer: &str, email: &str) -> Value {
    event(id, "customer.updated", created, json!({ "id": customer, "email": email }))
}

/// `subscription` is `customer/subscription`.
pub fn subscription(id: &str, change: &str, created: i64, subscription: &str, status: &str) -> Value {
    let (customer, _) = subscription.split_once('/').unwrap();
    let items = json!({ "data": [{ "price": { "id": "price_pro", "product": "prod_1" }, "current_period_end": 4_000_000_000_i64 }] });
    let object = json!({ "id": subscription, "customer": customer, "status": status, "items": items });
    event(id, &format!("customer.subscription.{change}"), created, object)
}
