//! What `init` writes for each provider.

pub struct Starter {
    pub source: String,
    pub configuration: String,
    /// Each file's name, and how its secret begins.
    pub secrets: Vec<(String, &'static str)>,
    pub example_file: &'static str,
    pub example: &'static str,
    /// What `send` needs beside the example, where the provider puts the event's type in a header.
    pub send_options: &'static str,
}

macro_rules! starter {
    ($name:literal) => {
        include_str!(concat!("../starters/", $name))
    };
}

pub fn of(provider: &str) -> Starter {
    let public_url = format!(
        "public_url = \"https://hooks.example.com/hooks/{provider}\" # As the provider has it: it signs the URL.\n"
    );
    let (example, settings, send_options) = match provider {
        "stripe" => return stripe(),
        "shopify" => (starter!("shopify.json"), "", "-H 'X-Shopify-Topic: orders/paid' "),
        "paddle" => (starter!("paddle.json"), "", ""),
        "github" => (starter!("github.json"), "", "-H 'X-GitHub-Event: issues' "),
        "hubspot" => (starter!("hubspot.json"), public_url.as_str(), ""),
        "twilio" => (starter!("twilio.json"), public_url.as_str(), ""),
        "twilio-callbacks" => (starter!("twilio-callbacks.txt"), public_url.as_str(), ""),
        "slack" => (starter!("slack.json"), "", ""),
        "semitexa" => (starter!("plain.json"), "", "-H 'X-Webhook-Event-Type: order.paid' "),
        "hmac" => (starter!("plain.json"), starter!("hmac.toml"), ""),
        _ => (starter!("plain.json"), "", ""),
    };
    Starter {
        source: provider.to_owned(),
        configuration: starter!("any.toml").replace("PROVIDER", provider).replace("SETTINGS\n", settings),
        secrets: vec![(provider.to_owned(), if provider == "standard-webhooks" { "whsec_" } else { "" })],
        example_file: if provider == "twilio-callbacks" { "example-event.txt" } else { "example-event.json" },
        example,
        send_options,
    }
}

fn stripe() -> Starter {
    Starter {
        source: "billing".into(),
        configuration: starter!("stripe.toml").into(),
        secrets: vec![("billing".into(), "whsec_"), ("access".into(), "")],
        example_file: "example-event.json",
        example: starter!("stripe.json"),
        send_options: "",
    }
}
