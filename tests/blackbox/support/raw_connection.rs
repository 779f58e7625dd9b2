//! One end of a TCP connection, for tests that control every byte.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::wait::DEFAULT_TIMEOUT;

/// A reset is treated as EOF. A read panics after [`DEFAULT_TIMEOUT`] without data.
pub struct RawConnection {
    pub stream: TcpStream,
    read_buffer: Vec<u8>,
}

/// An HTTP/1 request or response.
#[derive(Clone, Debug)]
pub struct RawMessage {
    /// The first line and the headers, as they were sent.
    pub head: String,
    /// Without any chunk framing.
    pub body: Vec<u8>,
}

impl RawConnection {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).await.expect("a connection"))
    }

    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream, read_buffer: Vec::new() }
    }

    /// Returns false if the peer has disconnected.
    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.stream.write_all(bytes.as_ref()).await.is_ok()
    }

    /// Sends `request` and reads its response. Panics if the response is incomplete.
    pub async fn send_and_receive(&mut self, request: impl AsRef<[u8]>) -> RawMessage {
        self.send(request).await;
        self.read_message().await.expect("a complete response")
    }

    /// Reads a head and the body that it declares, or `None` if the connection closes first.
    ///
    /// A head that declares no framing has no body here; [`Self::read_to_end`] gets what follows.
    pub async fn read_message(&mut self) -> Option<RawMessage> {
        let mut message = self.read_head().await?;
        let coding = message.header("transfer-encoding");
        if coding.is_some_and(|coding| coding.eq_ignore_ascii_case("chunked")) {
            message.body = self.read_chunks().await?;
        } else if let Some(length) = message.header("content-length") {
            message.body = self.read_exact(length.parse().expect("a length")).await?;
        }
        Some(message)
    }

    /// Reads a head and leaves any body unread.
    pub async fn read_head(&mut self) -> Option<RawMessage> {
        Some(RawMessage { head: self.read_until("\r\n\r\n").await?, body: Vec::new() })
    }

    /// Reads up to and including `end`.
    pub async fn read_until(&mut self, end: &str) -> Option<String> {
        loop {
            if let Some(start) = memchr::memmem::find(&self.read_buffer, end.as_bytes()) {
                let bytes = self.read_exact(start + end.len()).await?;
                return Some(String::from_utf8_lossy(&bytes).into_owned());
            }
            self.fill_buffer().await?;
        }
    }

    pub async fn read_exact(&mut self, length: usize) -> Option<Vec<u8>> {
        while self.read_buffer.len() < length {
            self.fill_buffer().await?;
        }
        let suffix = self.read_buffer.split_off(length);
        Some(std::mem::replace(&mut self.read_buffer, suffix))
    }

    /// Waits for the other end to close, and returns all that was still unread.
    pub async fn read_to_end(&mut self) -> String {
        while self.fill_buffer().await.is_some() {}
        String::from_utf8_lossy(&std::mem::take(&mut self.read_buffer)).into_owned()
    }

    async fn read_chunks(&mut self) -> Option<Vec<u8>> {
        let mut body = Vec::new();
        loop {
            let line = self.read_until("\r\n").await?;
            let size = line.split([';', '\r']).next().unwrap_or_default();
            let size = usize::from_str_radix(size, 16).expect("a chunk's size");
            if size == 0 {
                while self.read_until("\r\n").await? != "\r\n" {}
                return Some(body);
            }
            body.extend(self.read_exact(size).await?);
            assert_eq!(self.read_exact(2).await?, b"\r\n", "the end of a chunk");
        }
    }

    async fn fill_buffer(&mut self) -> Option<()> {
        self.read_buffer.reserve(16 << 10);
        let read = timeout(DEFAULT_TIMEOUT, self.stream.read_buf(&mut self.read_buffer)).await;
        matches!(read.expect("bytes or a close"), Ok(1..)).then_some(())
    }
}

impl RawMessage {
    pub fn first_line(&self) -> &str {
        self.head.lines().next().unwrap_or_default()
    }

    #[track_caller]
    pub fn status(&self) -> u16 {
        let status = self.first_line().split(' ').nth(1);
        status.and_then(|code| code.parse().ok()).expect("a response")
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        (self.head.lines().skip(1))
            .filter_map(|line| line.split_once(':'))
            .find_map(|(actual, value)| actual.eq_ignore_ascii_case(name).then(|| value.trim()))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}
