//! Each effect, checked at its destination. Hosted APIs are stand-ins that follow their documented contracts.

mod apis;
mod crm;
mod entitlement;
mod examples;
mod http;
mod resend;
mod smtp;
mod sql;
mod ties;
mod walks;
