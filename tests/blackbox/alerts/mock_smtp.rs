//! A mail server on loopback that stores each message. It rejects the recipient `unknown@` with 550, and the first
//! attempt for `deferred@` with 451.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

pub struct MockSmtp {
    pub address: SocketAddr,
    messages: Arc<Mutex<Vec<String>>>,
}

impl MockSmtp {
    /// Runs until the test's runtime ends.
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let smtp = Self { address: listener.local_addr().unwrap(), messages: Arc::default() };
        let (messages, has_deferred) = (smtp.messages.clone(), Arc::<AtomicBool>::default());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(handle_session(stream, messages.clone(), has_deferred.clone()));
            }
        });
        smtp
    }

    /// Returns the transcript of each message, from EHLO to the end of DATA.
    pub fn get_messages(&self) -> Vec<String> {
        self.messages.lock().clone()
    }
}

async fn handle_session(
    mut stream: TcpStream,
    messages: Arc<Mutex<Vec<String>>>,
    has_deferred: Arc<AtomicBool>,
) -> std::io::Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut lines, mut transcript, mut is_in_data) = (BufReader::new(reader).lines(), String::new(), false);
    writer.write_all(b"220 ready\r\n").await?;
    while let Some(line) = lines.next_line().await? {
        transcript = transcript + &line + "\n";
        let reply = match (is_in_data, line.as_str()) {
            (true, ".") => {
                messages.lock().push(std::mem::take(&mut transcript));
                "250 queued\r\n"
            }
            (true, _) => continue,
            (false, "RCPT TO:<unknown@example.com>") => "550 unknown mailbox\r\n",
            (false, "RCPT TO:<deferred@example.com>") if !has_deferred.swap(true, Ordering::SeqCst) => {
                "451 try later\r\n"
            }
            (false, "DATA") => "354 start mail input\r\n",
            (false, "QUIT") => "221 bye\r\n",
            (false, _) => "250 ok\r\n",
        };
        is_in_data = reply.starts_with("354");
        writer.write_all(reply.as_bytes()).await?;
    }
    Ok(())
}
