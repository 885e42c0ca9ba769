use std::{borrow::Cow, net::SocketAddr, num::NonZeroU32, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;

/// A type that a key can have.
pub trait Setting: Sized {
    /// What to write, as the end of a sentence that starts with "write".
    fn expected() -> String;

    fn from_toml(value: &Value) -> Option<Self>;
}

/// An identifier, which people write with quotes or, if it is all digits, without.
pub struct Id(pub String);

/// A length of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period(pub Duration);

/// An address to listen on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// A limit on how often something happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The time between two, when they are evenly spaced.
    pub interval: Duration,
}

macro_rules! setting {
    ($type:ty, $expected:literal, |$value:ident| $read:expr) => {
        impl Setting for $type {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn from_toml($value: &Value) -> Option<Self> {
                $read
            }
        }
    };
}

setting!(bool, "true or false, without quotes", |value| value.as_bool());
setting!(String, "text in quotes, not empty", |value| {
    // A multi-line string must mean the same in a file that was saved on Windows.
    value.as_str().filter(|text| !text.is_empty()).map(|text| text.replace("\r\n", "\n"))
});
setting!(Id, "an ID", |value| value.as_integer().map(|id| id.to_string()).or_else(|| String::from_toml(value)).map(Id));
setting!(NonZeroU32, "a whole number, 1 or more, without quotes", |value| {
    NonZeroU32::new(value.as_integer()?.try_into().ok()?)
});
setting!(SocketAddr, "an IP address and port, such as \"127.0.0.1:8080\" or \"0.0.0.0:8080\"", |value| {
    value.as_str()?.replace("localhost:", "127.0.0.1:").parse().ok()
});
setting!(Duration, "a time of at most 100 years with its unit, such as \"30s\", \"5m\" or \"7d\"", |value| {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(100 * 366 * 86_400);
    humantime::parse_duration(value.as_str()?).ok().filter(|duration| allowed.contains(duration))
});
setting!(Size, "a size of at most 1 PiB, such as \"512 KiB\" or \"10 GiB\"", |value| {
    let bytes = match value {
        Value::Integer(bytes) => *bytes,
        _ => value.as_str()?.parse::<bytesize::ByteSize>().ok()?.0.try_into().ok()?,
    };
    (1..=1 << 50).contains(&bytes).then_some(Size(bytes.unsigned_abs()))
});

setting!(Rate, "a count per time of at least one a day, such as \"10/s\" or \"100/10s\"", |value| {
    let (count, time) = value.as_str()?.split_once('/')?;
    let time =
        humantime::parse_duration(time.trim()).or_else(|_| humantime::parse_duration(&format!("1{}", time.trim())));
    let interval = time.ok()?.checked_div(count.trim().parse().ok()?)?;
    (!interval.is_zero() && interval <= Duration::from_secs(86_400)).then_some(Rate { interval })
});

/// Lets a type be a field of a struct that serde reads. Its schema has the advice that a fault gives.
macro_rules! field {
    ($($type:ident as $read:ty),*) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
                <$read>::from_toml(&Value::deserialize(value)?).map(Self::from).ok_or_else(|| Error::custom(<$read>::expected()))
            }
        }

        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": ["string", "integer"], "x-write": <$read>::expected() })
            }
        }
    )*};
}

field!(Id as Id, Listen as SocketAddr, Period as Duration, Rate as Rate, Size as Size);

impl From<Duration> for Period {
    fn from(time: Duration) -> Self {
        Self(time)
    }
}

impl From<SocketAddr> for Listen {
    fn from(address: SocketAddr) -> Self {
        Self(address)
    }
}

impl<T: Setting> Setting for Vec<T> {
    fn expected() -> String {
        format!("a list in [ ] with at least one entry, each of them {}", T::expected())
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value.as_array().filter(|list| !list.is_empty())?.iter().map(T::from_toml).collect()
    }
}
