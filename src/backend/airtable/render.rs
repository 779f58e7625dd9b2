//! Builds a table's response. Only its prefix differs between clients, so the rest is serialized and compressed once.

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use flate2::{Compression, Crc};
use http::StatusCode;
use tokio::sync::Semaphore;

use super::query::{Query, Selection};
use super::snapshot::{DeflatedBody, TableSnapshot, deflate_chunks};
use crate::http::HeaderBlock;
use crate::upstream::Response;

const MIN_COMPRESSED_SIZE: usize = 1024;
/// Larger inputs are processed on a blocking thread, so that the worker thread can serve other clients.
const MAX_INLINE_SIZE: usize = 128 << 10;

/// Limits the number of blocking threads that concurrent reads use.
static BLOCKING_TASK_PERMITS: Semaphore = Semaphore::const_new(4);

#[derive(Clone, Copy, Debug)]
pub struct Presentation {
    /// The number in "Limit consumed: N".
    pub consumed: u64,
    pub accepts_gzip: bool,
}

pub(super) async fn build_response(
    table: Arc<TableSnapshot>,
    query: &Query,
    presentation: Presentation,
    mut headers: HeaderBlock,
) -> Response {
    if query.has_filters() && !table.is_indexed() {
        let table = table.clone();
        run_blocking_if_large(table.json.len(), move || table.find_rows(0, "").len()).await;
    }
    let prefix = format!(r#"{{"message":"Limit consumed: {}","body":"#, presentation.consumed);
    let selection = query.select_rows(&table);
    let suffix = match &selection {
        Selection::All => vec![table.json.clone()],
        Selection::Range(rows) => vec!["[".into(), table.slice_rows(rows.clone()), "]}".into()],
        Selection::Indexes(rows) => vec![join_rows(&table, rows)],
    };
    let (is_all, length) = (matches!(selection, Selection::All), suffix.iter().map(Bytes::len).sum());
    headers.add("Content-Type", "application/json");
    headers.add("Vary", "Accept-Encoding");
    if !presentation.accepts_gzip || length < MIN_COMPRESSED_SIZE {
        return Response::from_parts(StatusCode::OK, headers, [prefix.into()].into_iter().chain(suffix).collect());
    }
    let chunks = run_blocking_if_large(if is_all && table.is_deflated() { 0 } else { length }, move || {
        if is_all {
            build_gzip_member(&prefix, table.get_deflated_body())
        } else {
            build_gzip_member(&prefix, &deflate_chunks(&suffix, Compression::fast()))
        }
    });
    Response::from_parts(StatusCode::OK, headers.with("Content-Encoding", "gzip"), chunks.await)
}

pub(super) async fn remove_attachment_urls(table: Arc<TableSnapshot>) -> Arc<TableSnapshot> {
    run_blocking_if_large(if table.has_url_free_snapshot() { 0 } else { table.json.len() }, move || {
        table.get_url_free_snapshot()
    })
    .await
}

async fn run_blocking_if_large<T: Send + 'static>(input_size: usize, task: impl FnOnce() -> T + Send + 'static) -> T {
    if input_size <= MAX_INLINE_SIZE {
        return task();
    }
    let _permit = BLOCKING_TASK_PERMITS.acquire().await;
    tokio::task::spawn_blocking(task).await.expect("rendering does not panic")
}

fn join_rows(table: &TableSnapshot, rows: &[usize]) -> Bytes {
    let mut json =
        Vec::with_capacity(rows.iter().map(|&row_index| table.get_row(row_index).len() + 1).sum::<usize>() + 3);
    json.push(b'[');
    for (position, &row_index) in rows.iter().enumerate() {
        json.extend_from_slice(if position == 0 { b"" } else { b"," });
        json.extend_from_slice(table.get_row(row_index));
    }
    json.extend_from_slice(b"]}");
    json.into()
}

/// Builds one gzip member (RFC 1952): `prefix` as a non-final stored block, followed by the blocks of `suffix`.
/// Two members would be simpler, but browsers and curl decode only the first.
fn build_gzip_member(prefix: &str, suffix: &DeflatedBody) -> Vec<Bytes> {
    let mut header = vec![0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff, 0];
    header.put_u16_le(prefix.len() as u16);
    header.put_u16_le(!(prefix.len() as u16));
    header.put_slice(prefix.as_bytes());
    let mut checksum = Crc::new();
    checksum.update(prefix.as_bytes());
    checksum.combine(&suffix.checksum);
    let trailer = [checksum.sum().to_le_bytes(), checksum.amount().to_le_bytes()].concat();
    vec![header.into(), suffix.bytes.clone(), trailer.into()]
}
