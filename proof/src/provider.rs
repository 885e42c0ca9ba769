//! Stripe's side of a delivery. It shares the cores with what it measures, so it is a socket and little more.

use std::{io::Write, sync::LazyLock};

use anyhow::ensure;
use ring::hmac;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub const SECRET: &str = "whsec_proof";

static KEY: LazyLock<hmac::Key> = LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()));

/// One HTTP/1.1 connection to `/hooks/billing`. After an error, open another.
pub struct Connection {
    socket: TcpStream,
    buffer: Vec<u8>,
}

impl Connection {
    pub async fn open(port: u16) -> anyhow::Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, buffer: Vec::new() })
    }

    /// Signs and posts `body`, and gives the answer's status.
    pub async fn deliver(&mut self, body: &[u8]) -> anyhow::Result<u16> {
        self.deliver_to("billing", body).await
    }

    pub async fn deliver_to(&mut self, source: &str, body: &[u8]) -> anyhow::Result<u16> {
        let (time, mut signature) = (crate::now() as u64, hmac::Context::with_key(&KEY));
        signature.update(format!("{time}.").as_bytes());
        signature.update(body);
        let mut digest = [0; 64];
        hex::encode_to_slice(signature.sign(), &mut digest)?;
        self.buffer.clear();
        write!(
            self.buffer,
            "POST /hooks/{source} HTTP/1.1\r\nHost: 127.0.0.1\r\nUser-Agent: Stripe/1.0 (+https://stripe.com/docs/webhooks)\r\n\
             Content-Type: application/json; charset=utf-8\r\nStripe-Signature: t={time},v1={}\r\nContent-Length: {}\r\n\r\n",
            str::from_utf8(&digest)?,
            body.len()
        )?;
        self.buffer.extend(body);
        self.socket.write_all(&self.buffer).await?;

        self.buffer.clear();
        loop {
            ensure!(self.socket.read_buf(&mut self.buffer).await? > 0, "the connection was closed");
            if let Some(status) = whole_answer(&self.buffer)? {
                return Ok(status);
            }
        }
    }
}

fn whole_answer(bytes: &[u8]) -> anyhow::Result<Option<u16>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut answer = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = answer.parse(bytes)? else { return Ok(None) };
    let length = answer.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length: usize = str::from_utf8(length.map_or(b"0", |header| header.value))?.parse()?;
    Ok(answer.code.filter(|_| bytes.len() >= head + length))
}
