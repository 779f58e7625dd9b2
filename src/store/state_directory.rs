//! The files that an instance on Redis stores in `data_dir`.
//!
//! Each Redis has a root directory with numbered subdirectories. An instance locks one subdirectory and writes only
//! there, so any number of instances can share `data_dir`.
//!
//! An instance also briefly locks a stopped instance's subdirectory to adopt its contents. It then holds a shared lock
//! on the root directory, which a starting instance waits for, so that it does not skip its previous subdirectory.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;
use crate::ratelimit::hash64;
use crate::telemetry::log::Throttle;

/// Bounds the startup delay if an instance is suspended while it holds the lock on the root directory.
const ROOT_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const ROOT_LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// One numbered subdirectory.
pub struct StateDirectory {
    path: PathBuf,
    /// `None` if the directory is only read. The mutex keeps writes in order even if their futures are dropped.
    lock: Option<Arc<tokio::sync::Mutex<File>>>,
    /// The shared lock on the root directory during an adoption. It is declared last, so that it is released last.
    _root_lock: Option<Arc<File>>,
}

impl StateDirectory {
    /// Locks the free subdirectory with the newest `file_name` or, if none has that file, the first free one.
    pub async fn lock_newest_free(data_directory: &Path, store: &Store, file_name: &str) -> io::Result<Self> {
        let root = build_root_path(data_directory, store);
        let _root_lock = lock_root_exclusively(&root).await;
        let mut used_directories = list_subdirectories(&root);
        used_directories.retain(|directory| directory.path.join(file_name).exists());
        used_directories.sort_by_cached_key(|directory| Reverse(directory.get_modification_time(file_name)));
        if let Some(directory) = used_directories.into_iter().find_map(|directory| directory.try_lock().ok()?) {
            return Ok(directory);
        }
        let mut subdirectories = (0..).map(|index: u32| Self::new(root.join(index.to_string())));
        subdirectories.find_map(|directory| directory.try_lock().transpose()).expect("the range is unbounded")
    }

    /// Returns every subdirectory for `store`, for reading.
    pub fn list_all(data_directory: &Path, store: &Store) -> Vec<Self> {
        list_subdirectories(&build_root_path(data_directory, store))
    }

    /// Locks and returns the subdirectories of stopped instances that contain `file_name`.
    pub fn lock_abandoned(&self, file_name: &str) -> Vec<Self> {
        self.lock_abandoned_if(|sibling| sibling.path.join(file_name).exists())
    }

    /// Locks and returns the subdirectories of stopped instances that match `predicate`.
    /// Returns none while another instance is selecting its subdirectory.
    pub fn lock_abandoned_if(&self, predicate: impl Fn(&Self) -> bool) -> Vec<Self> {
        let Some(root) = self.path.parent() else { return Vec::new() };
        let root_lock = File::open(root).ok().map(Arc::new);
        if root_lock.as_ref().is_some_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))) {
            return Vec::new();
        }
        list_subdirectories(root)
            .into_iter()
            .filter(|sibling| !sibling.is_same_as(self) && predicate(sibling))
            .filter_map(|sibling| Self { _root_lock: root_lock.clone(), ..sibling }.try_lock().ok()?)
            .collect()
    }

    pub fn get_path(&self) -> &Path {
        &self.path
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.path == other.path
    }

    pub fn get_modification_time(&self, file_name: &str) -> Option<SystemTime> {
        self.path.join(file_name).metadata().ok()?.modified().ok()
    }

    /// Returns `None` if the file is missing. A file that cannot be parsed is logged and renamed to `*.damaged`.
    pub fn read<T: DeserializeOwned>(&self, file_name: &str) -> Option<T> {
        let path = self.path.join(file_name);
        match fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Ok(value) => return Some(value),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => {
                tracing::error!(path = %path.display(), %error, "a file in data_dir cannot be read, and is ignored");
                if self.lock.is_some() {
                    let _ = fs::rename(&path, path.with_added_extension("damaged"));
                }
            }
        }
        None
    }

    /// Replaces the file atomically with the JSON of `build_value()`, on a blocking thread. A failure is logged.
    pub async fn write<T: Serialize>(
        &self,
        file_name: &str,
        build_value: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<()> {
        self.write_with_modification_time(file_name, None, build_value).await
    }

    /// Like [`Self::write`]. If `modified_at` is `None`, the file gets the current time.
    pub async fn write_with_modification_time<T: Serialize>(
        &self,
        file_name: &str,
        modified_at: Option<SystemTime>,
        build_value: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<()> {
        self.modify(file_name, move |path| {
            let temporary_path = path.with_added_extension("tmp");
            let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary_path)?;
            let mut writer = BufWriter::with_capacity(64 << 10, file);
            serde_json::to_writer(&mut writer, &build_value())?;
            let file = writer.into_inner()?;
            if let Some(modified_at) = modified_at {
                file.set_modified(modified_at)?;
            }
            file.sync_all()?;
            fs::rename(temporary_path, path)
        })
        .await
    }

    pub async fn remove(&self, file_name: &str) -> io::Result<()> {
        self.modify(file_name, |path| if path.exists() { fs::remove_file(path) } else { Ok(()) }).await
    }

    fn new(path: PathBuf) -> Self {
        Self { path, lock: None, _root_lock: None }
    }

    async fn modify(
        &self,
        file_name: &str,
        change: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        static LOG_THROTTLE: Throttle = Throttle::new();
        let guard = self.lock.clone().ok_or(ErrorKind::PermissionDenied)?.lock_owned().await;
        let (directory, path) = (self.path.clone(), self.path.join(file_name));
        let task = tokio::task::spawn_blocking(move || {
            let _guard = guard;
            change(&path).and_then(|()| File::open(directory)?.sync_all()).inspect_err(|error| {
                if LOG_THROTTLE.try_acquire() {
                    tracing::error!(path = %path.display(), %error, "a file in data_dir cannot be written");
                }
            })
        });
        task.await?
    }

    /// Returns `None` if an instance holds the lock.
    fn try_lock(self) -> io::Result<Option<Self>> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let file = File::create(self.path.join("lock"))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { lock: Some(Arc::new(file.into())), ..self })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

/// The name depends on the Redis address and prefix, so that one deployment's keys never reach another's store.
fn build_root_path(data_directory: &Path, store: &Store) -> PathBuf {
    data_directory.join(format!("redis-{:016x}", hash64(&[store.describe().as_bytes()])))
}

fn list_subdirectories(root: &Path) -> Vec<StateDirectory> {
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    entries.map(|entry| StateDirectory::new(entry.path())).collect()
}

/// Returns `None` if `root` does not exist. After a timeout or a lock error, the returned file is not locked.
async fn lock_root_exclusively(root: &Path) -> Option<File> {
    let (file, started_at) = (File::open(root).ok()?, Instant::now());
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && started_at.elapsed() < ROOT_LOCK_TIMEOUT {
        tokio::time::sleep(ROOT_LOCK_POLL_INTERVAL).await;
    }
    Some(file)
}
