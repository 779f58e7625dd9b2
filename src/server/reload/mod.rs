//! Loads a new config while the previous one stays active, and replaces it only if the new one is valid.

mod startup_settings;
mod unclosed_files;
mod watcher;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::signal::unix::Signal;
use tokio_util::sync::CancellationToken;

use self::startup_settings::StartupSettings;
use self::watcher::FileWatcher;
use crate::admission::ConfigSnapshot;
use crate::config::{Config, ConfigError, LoadMode, Loader, Topic};
use crate::frontend::admin::{ConfigReloader, ReloadError};
use crate::frontend::proxy::SharedState;
use crate::store::Store;
use crate::telemetry::{Event, events, metrics};

/// How long changed files must stay unchanged before they are loaded, so that a certificate and its key load together.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(300);
/// Detects a change that causes no event: on a network filesystem, or when no watch could be added.
const FALLBACK_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A file's inode, length and ctime. It follows symbolic links, so it also changes when a ConfigMap's link is swapped.
type FileVersion = Option<(u64, u64, i64, i64)>;

/// The config file and the files that it references, with their versions when they were read.
#[derive(Clone, Default)]
pub(super) struct WatchedFiles(Vec<(PathBuf, FileVersion)>);

pub(super) struct Reloader {
    loader: Loader,
    shared: Arc<SharedState>,
    store: Arc<Store>,
    startup_settings: StartupSettings,
    /// Held during a reload, so that an older one cannot finish last.
    watched_files: tokio::sync::Mutex<WatchedFiles>,
    file_watcher: FileWatcher,
    last_error: Mutex<Option<String>>,
}

impl WatchedFiles {
    fn list_paths(&self) -> Vec<PathBuf> {
        self.0.iter().map(|(path, _)| path.clone()).collect()
    }

    fn read_versions(&self) -> Vec<FileVersion> {
        self.0.iter().map(|(path, _)| read_file_version(path)).collect()
    }

    fn find_changed_file(&self) -> Option<PathBuf> {
        self.0
            .iter()
            .find(|(path, loaded_version)| read_file_version(path) != *loaded_version)
            .map(|(path, _)| path.clone())
    }
}

/// The versions of `known_files` are read before their contents, so that a change in between causes another reload.
pub(super) fn load_config(loader: &Loader, known_files: &WatchedFiles) -> (Result<Config, ConfigError>, WatchedFiles) {
    let known_files = known_files.0.iter().map(|(path, _)| path).chain([&loader.path]);
    let (initial_versions, mut files): (AHashMap<_, _>, _) =
        (known_files.map(|path| (path, read_file_version(path))).collect(), Vec::new());
    let config = loader.load_watching(LoadMode::Server, &mut files);
    let add_version = |path: PathBuf| {
        let version = initial_versions.get(&path).copied().unwrap_or_else(|| read_file_version(&path));
        (path, version)
    };
    (config, WatchedFiles(files.into_iter().map(add_version).collect()))
}

/// Uses ctime because a copy can preserve mtime. Returns `None` unless `path` is a regular file, such as for a pipe.
fn read_file_version(path: &Path) -> FileVersion {
    let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
    Some((metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()))
}

impl Reloader {
    pub fn new(loader: Loader, shared: Arc<SharedState>, store: Arc<Store>, watched_files: WatchedFiles) -> Arc<Self> {
        let startup_settings = StartupSettings::from_config(&shared.snapshot.load().config);
        let file_watcher = FileWatcher::new();
        file_watcher.watch_files(&watched_files.list_paths());
        Arc::new(Self {
            loader,
            shared,
            store,
            startup_settings,
            watched_files: watched_files.into(),
            file_watcher,
            last_error: Mutex::default(),
        })
    }

    /// Reloads on SIGHUP and after a file change, until `cancel` is cancelled.
    pub async fn run(self: Arc<Self>, mut sighup: Signal, cancel: CancellationToken) {
        let reload_loop = async {
            loop {
                tokio::select! {
                    _ = sighup.recv() => {}
                    () = self.wait_for_complete_change() => {}
                }
                let _ = self.reload().await;
            }
        };
        cancel.run_until_cancelled(reload_loop).await;
    }

    /// Returns when a file differs from the loaded one, no file is being written, and the debounce interval has passed.
    async fn wait_for_complete_change(&self) {
        loop {
            let watched_files = self.watched_files.lock().await.clone();
            if watched_files.find_changed_file().is_some()
                && self.file_watcher.find_unclosed_file(&watched_files.list_paths()).is_none()
            {
                let versions = watched_files.read_versions();
                tokio::time::sleep(DEBOUNCE_INTERVAL).await;
                // The admin API may have reloaded meanwhile.
                if watched_files.read_versions() == versions
                    && self.watched_files.lock().await.find_changed_file().is_some()
                {
                    return;
                }
            } else {
                let _ = tokio::time::timeout(FALLBACK_POLL_INTERVAL, self.file_watcher.wait_for_event()).await;
            }
        }
    }

    async fn replace_config(&self) -> Result<Vec<&'static str>, ReloadError> {
        let mut watched_files = self.watched_files.lock().await;
        let (loader, stored_keys) = (self.loader.clone(), self.shared.snapshot.load().keys.get_stored_index().clone());
        let known_files = watched_files.clone();
        let build = tokio::task::spawn_blocking(move || {
            let (config, watched_files) = load_config(&loader, &known_files);
            (config.map(|config| ConfigSnapshot::new(config, stored_keys)), watched_files)
        });
        let snapshot;
        (snapshot, *watched_files) = build.await.map_err(|error| ConfigError(error.to_string()))?;
        // In this order, one of the two checks detects a writer that finishes after the files were read.
        let unclosed_file = self.file_watcher.find_unclosed_file(&watched_files.list_paths());
        if let Some(path) = unclosed_file.or_else(|| watched_files.find_changed_file()) {
            // Without versions the files count as changed, so the reload is repeated when the write is complete.
            watched_files.0.iter_mut().for_each(|(_, version)| *version = None);
            return Err(ReloadError::WriteInProgress(path));
        }
        let mut snapshot = snapshot?;
        let needs_restart = self.startup_settings.apply(&snapshot.config, &self.store);
        snapshot.config.store = self.startup_settings.store.clone();
        self.shared.apply_snapshot(snapshot);
        Ok(needs_restart)
    }
}

impl ConfigReloader for Reloader {
    fn reload(&self) -> BoxFuture<'_, Result<Vec<&'static str>, ReloadError>> {
        let reload = async {
            let result = self.replace_config().await;
            if let Err(error @ ReloadError::WriteInProgress(_)) = &result {
                tracing::warn!("{error}");
                return result;
            }
            metrics::RELOAD_SUCCESS.set(result.is_ok().into());
            *self.last_error.lock() = result.as_ref().err().map(ToString::to_string);
            match &result {
                Ok(settings) if settings.is_empty() => tracing::info!("the config is reloaded"),
                Ok(settings) => {
                    tracing::warn!("the config is reloaded, but a restart is needed for {}", settings.join(", "))
                }
                Err(error) => {
                    let error = error.to_string();
                    tracing::error!(error, "the reload failed, and the previous config stays active");
                    let cause = error.lines().take(2).map(str::trim).collect::<Vec<_>>().join(" ");
                    events::emit(Event::new(
                        Topic::Reload,
                        "failed",
                        format!("A reload failed, and the previous config stays active: {cause}"),
                    ));
                }
            }
            result
        };
        reload.boxed()
    }

    fn get_last_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }
}
