//! Buffers log lines without blocking on I/O, and writes them to standard error from a dedicated thread.
//!
//! `tracing_appender::non_blocking` is not used, because it allocates and sends on a shared channel for every line.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;

use super::metrics;

const BUFFER_COUNT: usize = 16;
/// A buffer of this size drops further lines.
const MAX_BUFFER_BYTES: usize = 4 << 20;
const FLUSH_INTERVAL: Duration = Duration::from_millis(25);

#[repr(align(128))]
struct Buffer(Mutex<Vec<u8>>);

static BUFFERS: [Buffer; BUFFER_COUNT] = [const { Buffer(Mutex::new(Vec::new())) }; BUFFER_COUNT];
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Locked during a write, so that `flush` waits for lines that were already taken from their buffer.
static WRITE_BUFFER: Mutex<Vec<u8>> = Mutex::new(Vec::new());

thread_local! {
    static BUFFER_INDEX: usize = THREAD_COUNT.fetch_add(1, Ordering::Relaxed) % BUFFER_COUNT;
}

pub(super) fn start_flush_thread() {
    let flush_loop = || {
        loop {
            std::thread::sleep(FLUSH_INTERVAL);
            write_buffers();
        }
    };
    std::thread::Builder::new().name("log".into()).spawn(flush_loop).expect("a thread can be started");
}

/// Calls `write`, which must append complete lines, unless this thread's buffer is full.
pub(super) fn append_lines(write: impl FnOnce(&mut Vec<u8>)) {
    let mut buffer = BUFFERS[BUFFER_INDEX.with(|index| *index)].0.lock();
    if buffer.len() < MAX_BUFFER_BYTES { write(&mut buffer) } else { metrics::LOG_LINES_DROPPED.inc() }
}

/// Writes all buffered lines, with a timeout of 1 second in case standard error blocks.
pub(super) fn flush() {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        write_buffers();
        sender.send(())
    });
    let _ = receiver.recv_timeout(Duration::from_secs(1));
}

fn write_buffers() {
    let mut lines = WRITE_BUFFER.lock();
    for buffer in &BUFFERS {
        let mut buffer = buffer.0.lock();
        if !buffer.is_empty() {
            std::mem::swap(&mut *buffer, &mut *lines);
            drop(buffer);
            let _ = io::stderr().write_all(&lines);
            lines.clear();
        }
    }
}

/// The sink's adapter for `tracing`, which passes one complete line per `write` call.
pub(super) struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        append_lines(|buffer| buffer.extend_from_slice(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
