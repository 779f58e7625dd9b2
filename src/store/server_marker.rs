//! Records which store the server of a config file uses, so that a command cannot change another store by mistake.
//!
//! The two can differ because `--redis-url`, `--data-dir` and environment variables apply to one process only.
//!
//! The marker is a file. On Linux, a running server also serves it on an abstract Unix socket, which needs no writable
//! directory.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::sqlite::{self, DATABASE_FILE_NAME};
use super::{Backend, Result, Role, Store, StoreError};
use crate::config::{Config, Loader, StoreConfig};
use crate::ratelimit::hash64;

/// How often a server retries to bind the socket while another server of the same config file has it.
const SOCKET_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Limits one exchange on the socket, so that a suspended peer blocks neither side.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_MARKER_BYTES: u64 = 16 << 10;

/// The marker of a running server.
pub struct ServerMarker {
    /// The server holds a shared lock on each.
    _files: Vec<File>,
    json: Vec<u8>,
    socket_path: Option<PathBuf>,
    listener: Option<UnixListener>,
}

#[derive(Serialize, Deserialize)]
struct MarkerContent {
    store: String,
    instance: String,
    /// True if a flag or a `TOLLGATE_*` variable selected the store.
    is_overridden: bool,
}

/// The marker that applies to a command.
struct FoundMarker {
    /// The marker file, if its server has stopped.
    stale_path: Option<PathBuf>,
    content: MarkerContent,
}

impl ServerMarker {
    /// Writes the marker to `data_dir` and, unless that is the default directory and writable, beside the config file.
    /// A directory that is not writable is skipped.
    pub fn create(loader: &Loader, config: &Config, store: &Store, instance: &str) -> Self {
        let overrides = &loader.overrides;
        let is_overridden = overrides.redis_url.is_some() || (overrides.data_dir.is_some() && !store.is_shared());
        let content = MarkerContent { store: store.describe(), instance: instance.to_owned(), is_overridden };
        let json = serde_json::to_vec(&content).unwrap_or_default();
        let write_marker = |directory: &Path| -> io::Result<File> {
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            let mut file = File::create(directory.join(build_file_name(loader)))?;
            file.write_all(&json)?;
            file.lock_shared()?;
            Ok(file)
        };
        let mut files = Vec::from_iter(write_marker(&config.data_directory));
        let config_directory = get_config_directory(loader);
        let default_directory = config_directory.join(Loader::DEFAULT_DATA_DIRECTORY);
        if files.is_empty() || config.data_directory.canonicalize().ok() != default_directory.canonicalize().ok() {
            files.extend(write_marker(&config_directory));
        }
        let socket_path = build_socket_path(loader);
        let listener = socket_path.as_ref().and_then(|path| UnixListener::bind(path).ok());
        Self { _files: files, json, socket_path, listener }
    }

    /// Serves the marker on the socket and holds the file locks until `cancel` is cancelled.
    pub async fn run(mut self, cancel: CancellationToken) {
        let accept_loop = async {
            loop {
                if let Some(listener) = &self.listener
                    && let Ok((mut stream, _)) = listener.accept().await
                {
                    let _ = timeout(SOCKET_TIMEOUT, stream.write_all(&self.json)).await;
                    continue;
                }
                tokio::time::sleep(SOCKET_RETRY_INTERVAL).await;
                if self.listener.is_none() {
                    self.listener = self.socket_path.as_ref().and_then(|path| UnixListener::bind(path).ok());
                }
            }
        };
        cancel.run_until_cancelled(accept_loop).await;
    }
}

impl Store {
    /// Opens and connects to the store for a command. Fails if the server of this config file uses another store.
    pub async fn open_for_command(loader: &Loader, config: &Config) -> Result<Self> {
        let marker = find_marker(loader, config).await;
        // Checked before opening, which would create an empty database.
        if let (Some(marker), StoreConfig::Embedded) = (&marker, &config.store) {
            marker.ensure_matches(&sqlite::describe(&config.data_directory))?;
        }
        let store = Self::open(config, Role::Command)?;
        store.initialize_connection().await?;
        // The same Redis can have another address, so the server's heartbeat there also identifies it.
        if let (Some(marker), Backend::Redis(redis)) = (&marker, &store.backend)
            && !redis.has_instance(&marker.content.instance).await?
        {
            marker.ensure_matches(&redis.describe())?;
        }
        Ok(store)
    }
}

impl FoundMarker {
    fn ensure_matches(&self, command_store: &str) -> Result<()> {
        let MarkerContent { store, is_overridden, .. } = &self.content;
        let advice = match (&self.stale_path, is_overridden) {
            _ if store == command_store => return Ok(()),
            // The next start reads the store from the config file, as this command has.
            (Some(_), false) => return Ok(()),
            (None, _) => "or restart the server if it is to use the other store".to_owned(),
            (Some(path), true) => format!("or delete {} if the server will no longer use that store", path.display()),
        };
        Err(StoreError::Unavailable(format!(
            "the server of this config file uses {store}, but this command would use {command_store}; \
             give the command the server's --redis-url, --data-dir and environment variables, {advice}"
        )))
    }
}

/// Returns the most recently written marker file of this config file or, if its server is not running, the marker
/// on the socket.
async fn find_marker(loader: &Loader, config: &Config) -> Option<FoundMarker> {
    let (file_name, config_directory) = (build_file_name(loader), get_config_directory(loader));
    // An explicit `--data-dir` that holds data, such as a restored backup, is independent of the other directories.
    let is_independent = loader.overrides.data_dir.is_some()
        && [DATABASE_FILE_NAME, &file_name].iter().any(|name| config.data_directory.join(name).exists());
    let directories =
        [config.data_directory.clone(), config_directory.join(Loader::DEFAULT_DATA_DIRECTORY), config_directory];
    let paths = directories.iter().take(if is_independent { 1 } else { 3 }).map(|directory| directory.join(&file_name));
    let newest = paths.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).max();
    let marker = newest.and_then(|(_, path)| read_marker_file(path));
    if is_independent || marker.as_ref().is_some_and(|marker| marker.stale_path.is_none()) {
        return marker;
    }
    timeout(SOCKET_TIMEOUT, read_marker_socket(loader)).await.ok().flatten().or(marker)
}

fn read_marker_file(path: PathBuf) -> Option<FoundMarker> {
    let content = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
    let is_running = File::open(&path).is_ok_and(|file| file.try_lock().is_err());
    Some(FoundMarker { stale_path: (!is_running).then_some(path), content })
}

/// Any local user can bind the socket, so its content is bounded, must be printable, and can only make a command fail.
async fn read_marker_socket(loader: &Loader) -> Option<FoundMarker> {
    let (stream, mut json) = (UnixStream::connect(build_socket_path(loader)?).await.ok()?, Vec::new());
    stream.take(MAX_MARKER_BYTES).read_to_end(&mut json).await.ok()?;
    let content: MarkerContent = serde_json::from_slice(&json).ok()?;
    (!content.store.contains(char::is_control)).then_some(FoundMarker { stale_path: None, content })
}

/// Returns `None` except on Linux, where a leading NUL selects the abstract namespace. The name includes the config
/// directory's inode, since containers that share a network namespace can have different configs at the same path.
fn build_socket_path(loader: &Loader) -> Option<PathBuf> {
    let metadata = get_config_directory(loader).metadata().ok().filter(|_| cfg!(target_os = "linux"))?;
    Some(format!("\0{}-{:x}-{:x}", build_file_name(loader), metadata.dev(), metadata.ino()).into())
}

fn get_config_directory(loader: &Loader) -> PathBuf {
    let directory = loader.path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."));
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}

/// The name depends on the config file's path, since several configs can share a directory.
fn build_file_name(loader: &Loader) -> String {
    let config_path = get_config_directory(loader).join(loader.path.file_name().unwrap_or_default());
    format!(".tollgate-server-{:016x}", hash64(&[config_path.as_os_str().as_encoded_bytes()]))
}
