//! Derives from inotify events which files a writer has changed and not closed.
//!
//! An event does not identify its process, and an open event has no access mode. A close event is therefore attributed
//! first to the processes that opened the file after its last write, such as `touch`, and only then to the writer.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use notify::event::{AccessKind, AccessMode, CreateKind, ModifyKind, RenameMode};
use notify::{Event, EventKind};

/// How long a file counts as unclosed after a close event that may have been the writer's. Without this limit, a reader
/// that keeps the file open, or two events that inotify merged, would block reloads indefinitely.
const AMBIGUOUS_CLOSE_TIMEOUT: Duration = Duration::from_mins(1);

/// The files in the watched directories that were created or modified, and not closed since. The paths are canonical.
#[derive(Default)]
pub(super) struct UnclosedFiles {
    states: AHashMap<PathBuf, WriteState>,
    /// The state of the last file that was renamed, until the event with its new path arrives.
    renamed: Option<(usize, WriteState)>,
}

/// The events since the last write to a file, or since its creation.
#[derive(Clone, Copy, Default)]
struct WriteState {
    is_modified: bool,
    /// Open events minus read-only close events.
    open_count: u32,
    write_close_count: u32,
    last_write_close_at: Option<Instant>,
}

impl UnclosedFiles {
    pub fn contains(&self, path: &Path) -> bool {
        let Some(state) = self.states.get(path) else { return false };
        // A hard link is created without being opened, but then it has content.
        state.last_write_close_at.is_none_or(|closed_at| closed_at.elapsed() < AMBIGUOUS_CLOSE_TIMEOUT)
            && path.metadata().is_ok_and(|metadata| metadata.is_file() && (state.is_modified || metadata.len() == 0))
    }

    pub fn retain(&mut self, predicate: impl Fn(&Path) -> bool) {
        self.states.retain(|path, _| predicate(path));
    }

    pub fn apply_event(&mut self, event: &Event) {
        if event.need_rescan() {
            // The queue overflowed. A lost close event would otherwise block reloads indefinitely.
            self.states.clear();
        }
        let Some(path) = event.paths.first() else { return };
        match event.kind {
            EventKind::Create(CreateKind::File) => drop(self.states.insert(path.clone(), WriteState::default())),
            EventKind::Modify(ModifyKind::Data(_)) => {
                if self.states.get(path).is_some_and(|state| state.is_modified) || !has_explicit_mtime(path) {
                    self.states.insert(path.clone(), WriteState { is_modified: true, ..WriteState::default() });
                }
            }
            EventKind::Modify(ModifyKind::Name(RenameMode::From)) => {
                let state = self.states.remove(path);
                self.renamed = event.tracker().zip(state);
            }
            EventKind::Modify(ModifyKind::Name(RenameMode::To)) => {
                self.states.remove(path);
                let renamed = self.renamed.take().filter(|(tracker, _)| event.tracker() == Some(*tracker));
                self.states.extend(renamed.map(|(_, state)| (path.clone(), state)));
            }
            EventKind::Access(kind) => {
                let Some(state) = self.states.get_mut(path) else { return };
                state.record_access(kind);
                if state.has_writer_closed() {
                    self.states.remove(path);
                }
            }
            // If the path exists, this event is for the inode that the current file replaced.
            EventKind::Remove(_) if !path.exists() => drop(self.states.remove(path)),
            _ => {}
        }
    }
}

impl WriteState {
    fn record_access(&mut self, kind: AccessKind) {
        match kind {
            AccessKind::Open(_) => self.open_count += 1,
            AccessKind::Close(AccessMode::Write) => {
                self.write_close_count += 1;
                self.last_write_close_at = Some(Instant::now());
            }
            AccessKind::Close(_) => self.open_count = self.open_count.saturating_sub(1),
            _ => {}
        }
    }

    fn has_writer_closed(&self) -> bool {
        // The open event of the process that created the file follows the create event.
        self.write_close_count > self.open_count.saturating_sub(u32::from(!self.is_modified))
    }
}

/// Setting only the mtime causes the same event as a write, but needs no open file. A write sets mtime and ctime alike.
fn has_explicit_mtime(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.ctime().abs_diff(metadata.mtime()) > 1)
}
