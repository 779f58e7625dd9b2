//! Uses filesystem events to detect that a file may have changed, and that a writer has not closed it yet.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::unclosed_files::UnclosedFiles;

/// Only inotify reports that a file was closed.
const HAS_CLOSE_EVENTS: bool = cfg!(target_os = "linux");

pub(super) struct FileWatcher {
    watches: Mutex<Watches>,
    unclosed_files: Arc<Mutex<UnclosedFiles>>,
    change_signal: Arc<Notify>,
}

#[derive(Default)]
struct Watches {
    /// Created on first use, and again after a failure such as reaching `fs.inotify.max_user_instances`.
    backend: Option<RecommendedWatcher>,
    paths: BTreeSet<PathBuf>,
    has_failed: bool,
}

impl FileWatcher {
    pub fn new() -> Self {
        Self { watches: Mutex::default(), unclosed_files: Arc::default(), change_signal: Arc::default() }
    }

    /// Returns after an event that may have completed a change, which can also concern an unrelated file.
    pub async fn wait_for_event(&self) {
        self.change_signal.notified().await;
    }

    /// Replaces the watches with those that `files` need now. A failure is logged, and retried by the next call.
    pub fn watch_files(&self, files: &[PathBuf]) {
        let mut watches = self.watches.lock();
        let result = self.replace_watches(&mut watches, files.iter().flat_map(|file| list_watch_paths(file)).collect());
        if let (Err(error), false) = (&result, watches.has_failed) {
            tracing::warn!(%error, "cannot watch the config files, so they are polled and an unfinished write is not detected");
        }
        watches.has_failed = result.is_err();
    }

    /// Returns the first of `files` that a writer has changed and not closed.
    pub fn find_unclosed_file(&self, files: &[PathBuf]) -> Option<PathBuf> {
        // Adding a watch also makes `notify` deliver all queued events, so the states are current.
        self.watch_files(files);
        let is_unclosed =
            |file: &&PathBuf| file.canonicalize().is_ok_and(|path| self.unclosed_files.lock().contains(&path));
        files.iter().find(is_unclosed).cloned()
    }

    fn replace_watches(&self, watches: &mut Watches, paths: BTreeSet<PathBuf>) -> notify::Result<()> {
        let backend = match &mut watches.backend {
            Some(backend) => backend,
            empty => empty.insert(self.create_backend()?),
        };
        for obsolete_path in watches.paths.difference(&paths) {
            // This fails if the path was deleted, which has already removed its watch.
            let _ = backend.unwatch(obsolete_path);
        }
        // A path that is watched already may have a new inode, so every watch is added again.
        let mut result = Ok(());
        for path in &paths {
            if let Err(error) = backend.watch(path, RecursiveMode::NonRecursive)
                && path.exists()
            {
                result = Err(error);
            }
        }
        let is_watched =
            |path: &Path| paths.contains(path) || path.parent().is_some_and(|parent| paths.contains(parent));
        self.unclosed_files.lock().retain(is_watched);
        watches.paths = paths;
        result
    }

    fn create_backend(&self) -> notify::Result<RecommendedWatcher> {
        let (unclosed_files, change_signal) = (self.unclosed_files.clone(), self.change_signal.clone());
        let handle_event = move |event: notify::Result<Event>| {
            let Ok(event) = event else { return };
            if HAS_CLOSE_EVENTS {
                unclosed_files.lock().apply_event(&event);
            }
            let may_complete_change = match event.kind {
                EventKind::Modify(ModifyKind::Data(_)) => !HAS_CLOSE_EVENTS,
                EventKind::Access(kind) => kind == AccessKind::Close(AccessMode::Write),
                _ => true,
            };
            if may_complete_change {
                change_signal.notify_one();
            }
        };
        let event_kinds = EventKindMask::CORE
            | EventKindMask::ACCESS_OPEN
            | EventKindMask::ACCESS_CLOSE
            | EventKindMask::ACCESS_CLOSE_NOWRITE;
        RecommendedWatcher::new(handle_event, notify::Config::default().with_event_kinds(event_kinds))
    }
}

/// Returns the canonical paths to watch for `file`:
///
/// - its directory, which reports a replacement;
/// - the directory of each symbolic link in its path, which reports a swap of that link;
/// - the file itself, because a write to a bind-mounted file is reported only to the directory of the mount's source.
fn list_watch_paths(file: &Path) -> Vec<PathBuf> {
    let Ok(file) = std::path::absolute(file) else { return Vec::new() };
    let target = file.canonicalize().ok().filter(|target| target.is_file());
    let links = file.ancestors().filter(|ancestor| ancestor.is_symlink());
    let directories =
        links.chain([file.as_path()]).chain(target.as_deref()).filter_map(|path| path.parent()?.canonicalize().ok());
    directories.chain(target.clone()).collect()
}
