//! Each service with only the permissions that `docs/streams.md` lists for it.

use std::{fs, path::Path, process::Command};

use testkit::{
    local::{Kafka, free_port},
    tools,
};

use crate::{
    operate::admin,
    rig::{broker::is_kafka, stripe::*, *},
};

const STREAM: &str = "guarded";

async fn nats(folder: &Path) -> Broker {
    let subjects = [
        ("ingress", "NAME"),
        (
            "consumer",
            "NAME $JS.API.CONSUMER.INFO.NAME.* $JS.API.CONSUMER.MSG.NEXT.NAME.* $JS.API.STREAM.MSG.GET.NAME $JS.ACK.>",
        ),
        ("admin", "NAME $JS.API.CONSUMER.INFO.NAME.* $JS.API.STREAM.MSG.GET.NAME"),
        (
            "migrate",
            "$JS.API.STREAM.CREATE.NAME $JS.API.STREAM.UPDATE.NAME $JS.API.CONSUMER.CREATE.NAME.> $JS.API.CONSUMER.INFO.NAME.*",
        ),
    ];
    let user = |(name, subjects): (&str, &str)| {
        let publish = Vec::from_iter(
            subjects.split(' ').chain(["$JS.API.STREAM.INFO.NAME"]).map(|subject| subject.replace("NAME", STREAM)),
        );
        format!(
            "{{ user: {name}, password: right, permissions: {{ publish: {publish:?}, subscribe: [\"_INBOX.>\"] }} }}"
        )
    };
    Broker::nats(folder, &format!("authorization {{ users: [{}] }}", subjects.map(user).join(","))).await
}

/// Kafka's command for ACLs is not among the broker's libraries, but its client is.
const GRANT: &str = r#"
import java.util.*;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.common.acl.*;
import org.apache.kafka.common.resource.*;

public class Grant {
    public static void main(String[] words) throws Exception {
        var bindings = new ArrayList<AclBinding>();
        for (int i = 2; i < words.length; i += 3) {
            var resource = new ResourcePattern(ResourceType.fromString(words[i + 1]), words[1], PatternType.PREFIXED);
            var entry = new AccessControlEntry("User:" + words[i], "*", AclOperation.fromString(words[i + 2]), AclPermissionType.ALLOW);
            bindings.add(new AclBinding(resource, entry));
        }
        try (var admin = Admin.create(Map.of("bootstrap.servers", words[0], "enable.metrics.push", "false"))) {
            admin.createAcls(bindings).all().get();
        }
    }
}
"#;

async fn kafka(folder: &Path) -> Broker {
    let grants = [
        ("ingress", "topic write"),
        ("consumer", "topic read,topic write,group read,group describe"),
        ("admin", "topic read,topic write,group describe"),
        ("migrate", "topic create,topic alter,topic alter_configs"),
    ];
    let (port, users) = (free_port(), grants.map(|(user, _)| format!("user_{user}=\"right\"")).join(" "));
    let properties = format!(
        "listeners={{listeners}},SASL_PLAINTEXT://127.0.0.1:{port}\nsasl.enabled.mechanisms=PLAIN\n\
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT\n\
         listener.name.sasl_plaintext.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required {users};\n\
         authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\nsuper.users=User:ANONYMOUS"
    );
    let kafka = Kafka::start(&tools(), folder, 1, &properties, &[]).await.unwrap();
    fs::write(folder.join("Grant.java"), GRANT).unwrap();
    let mut grant = Command::new(tools().program("kafka", "kafka-java").unwrap());
    grant.current_dir(folder).args(["Grant.java", &kafka.url["kafka://".len()..], STREAM]);
    for (user, grants) in grants {
        for words in grants.split(',').chain(["topic describe", "topic describe_configs"]) {
            grant.arg(user).args(words.split(' '));
        }
    }
    let (succeeded, text) = run(grant).await;
    assert!(succeeded, "{text}");
    Broker::new(format!("kafka://127.0.0.1:{port}"), kafka.nodes)
}

#[tokio::test]
async fn the_documented_permissions_are_enough_and_are_enforced() {
    let mut rig =
        Rig::with_broker(async |folder| if is_kafka() { kafka(folder).await } else { nats(folder).await }).await;
    rig.broker.stream = STREAM.into();
    rig.configure(&[&admin(), "stream.sasl = 'plain'", BILLING, MAIL]);
    let signed_in = |user: &str, line: &str| {
        let mut command = rig.command(line);
        command.env("STREAM_URL", rig.broker.url.replace("://", &format!("://{user}:right@")));
        command
    };
    assert!(!run(signed_in("consumer", "migrate")).await.0, "a consumer may not make the stream");
    let (succeeded, text) = run(signed_in("migrate", "migrate")).await;
    assert!(succeeded, "{text}");

    let (ingress, _admin) =
        (rig.start(signed_in("ingress", "serve ingress")).await, rig.start(signed_in("admin", "serve admin")).await);
    let _consumers = (
        rig.start(signed_in("consumer", "serve inbox")).await,
        rig.start(signed_in("consumer", "serve effect mail")).await,
    );
    rig.dump("hooklatch_effect_mail").await;
    ingress.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.await_sql("select state from @mail.actions where not exists (table @mail.marks)", &["done"]).await;
    rig.await_sql("select count(*) from @inbox.events", &["1"]).await;
    assert_contains(&rig.succeed("replay --yes").await, &["Replay: done"]);
    rig.succeed("status --check").await;

    rig.restore("hooklatch_effect_mail").await;
    rig.await_sql("select state, reason_code from @mail.actions", &["done|restored"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}
