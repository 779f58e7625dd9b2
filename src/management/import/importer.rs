//! Validates the rows of an import, and stores them as keys.

use std::cell::LazyCell;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use jiff::SignedDuration;
use serde::Serialize;
use utoipa::ToSchema;

use super::columns::{ColumnMapping, ColumnRules, Field, ImportOptions};
use super::error::{ImportError, RowError};
use super::spreadsheet::{Row, Spreadsheet, check_cell_not_corrupted, normalize_date};
use super::status::{RowStatus, StatusColumn, is_null};
use crate::admission::ConfigSnapshot;
use crate::config::{Digest, KeyRecord, Secret, validate_name};
use crate::management::error::ManagementError;
use crate::management::keys::{DEFAULT_PLAN, KeyUpdate};
use crate::management::parameter_error::ParameterError;
use crate::store::{Document, DurableData, Record, Store};

/// A row that is marked as expired expires this long before the import, so an instance whose clock is behind rejects it too.
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_hours(1);

/// Rows that have all been validated.
pub struct ValidatedImport {
    documents: Vec<Document>,
    summary: ImportSummary,
}

#[derive(Debug, Default, Serialize, ToSchema)]
#[schema(as = Imported)]
pub struct ImportSummary {
    /// The number of keys stored, including the revoked and expired ones.
    pub imported: usize,
    pub revoked: usize,
    /// The number of keys that are expired and not revoked.
    pub expired: usize,
    /// The columns that `ignore` selected.
    pub ignored_columns: Vec<String>,
}

impl ValidatedImport {
    pub fn get_row_count(&self) -> usize {
        self.documents.len()
    }
}

/// Created by `KeyService::create_importer`, which loads the stored keys into `snapshot`.
#[derive(Clone)]
pub struct KeyImporter {
    store: Arc<Store>,
    snapshot: Arc<ConfigSnapshot>,
}

impl KeyImporter {
    pub(in crate::management) fn new(store: Arc<Store>, snapshot: Arc<ConfigSnapshot>) -> Self {
        Self { store, snapshot }
    }

    /// Validates every row of the CSV `text`. `on_progress` receives the number of bytes validated so far.
    pub fn validate_import(
        &self,
        text: &str,
        options: &ImportOptions,
        on_progress: &dyn Fn(u64),
    ) -> Result<ValidatedImport, ImportError> {
        let rules = ColumnRules::parse(options)?;
        if text.trim().is_empty() {
            return Err(ImportError::EmptyFile);
        }
        let spreadsheet = Spreadsheet::parse(text, |names| rules.is_header(names)).ok_or(ImportError::MissingHeader)?;
        let mapping = rules.map_columns(&spreadsheet)?;
        let status_columns: Vec<_> =
            mapping.list_status_columns().map(|(index, field)| StatusColumn::new(&spreadsheet, index, field)).collect();
        let is_day_first = LazyCell::new(|| spreadsheet.detect_day_first(mapping.find_column(Field::Expires)?));
        let (mut documents, mut summary) = (Vec::new(), ImportSummary::default());
        let (mut ids, mut ids_by_digest) = (AHashSet::new(), AHashMap::new());
        for row in spreadsheet.iter_rows() {
            let build_error = |cause| ImportError::InvalidRow { location: row.format_location(), cause };
            row.validate_syntax().map_err(build_error)?;
            let mut record = self.read_row(&row, &mapping, || *is_day_first).map_err(build_error)?;
            for column in &status_columns {
                apply_status(&mut record, column.read_status(&row).map_err(build_error)?);
            }
            let (keys, id) = (&self.snapshot.keys, &record.id);
            if !ids.insert(id.clone()) {
                return Err(build_error(RowError::DuplicateId(id.clone())));
            }
            if keys.get(id).is_some() {
                return Err(build_error(RowError::KeyExists(id.clone())));
            }
            let stored_id = keys.find(&record.sha256).map(|key| key.record.id.clone());
            if let Some(other_id) = ids_by_digest.insert(record.sha256, id.clone()).or(stored_id) {
                return Err(build_error(RowError::DuplicateSecret { id: id.clone(), other_id }));
            }
            summary.revoked += usize::from(record.revoked);
            summary.expired += usize::from(!record.revoked && record.has_expired(record.created));
            documents.push(record.to_document());
            if documents.len() % 1000 == 0 {
                on_progress(row.get_end_offset() as u64);
            }
        }
        // Sorted insertion has better locality, in the store's index and in an instance that loads the keys.
        documents.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        let summary =
            ImportSummary { imported: documents.len(), ignored_columns: mapping.ignored_columns.clone(), ..summary };
        Ok(ValidatedImport { documents, summary })
    }

    /// Stores all keys or none. `on_progress` receives the number of keys in each batch that is written.
    pub async fn import_keys(
        &self,
        import: ValidatedImport,
        on_progress: &(dyn Fn(u64) + Sync),
    ) -> Result<ImportSummary, ManagementError> {
        self.store.ensure_durable(DurableData::Keys).await?;
        match self.store.records.create_keys(import.documents, on_progress).await? {
            None => Ok(import.summary),
            Some(id) => Err(ManagementError::ImportedKeyExists(id.to_string())),
        }
    }

    fn read_row(
        &self,
        row: &Row<'_>,
        mapping: &ColumnMapping,
        is_day_first: impl Fn() -> Option<bool>,
    ) -> Result<KeyRecord, RowError> {
        let get_cell = |field| row.get_cell(mapping.find_column(field)?);
        let [id, secret, account] = [Field::Id, Field::Secret, Field::Account].map(get_cell);
        for (name, cell) in [("id", id), ("secret", secret), ("account", account)] {
            check_cell_not_corrupted(name, cell.unwrap_or_default())?;
        }
        let secret =
            secret.map(Secret::parse).transpose().map_err(|error| RowError::InvalidSecret(error.to_string()))?;
        let digest = get_cell(Field::Sha256).map(str::parse::<Digest>).transpose();
        let digest = digest.map_err(|error| RowError::InvalidSecret(error.to_string()))?;
        let sha256 = match (secret.map(|secret| secret.digest()), digest) {
            (Some(expected), Some(actual)) if expected != actual => return Err(RowError::DigestMismatch),
            (Some(digest), _) | (_, Some(digest)) => digest,
            (None, None) => return Err(RowError::MissingSecret),
        };
        let id = validate_name("id", id.unwrap_or_default()).map_err(ParameterError::from_name)?;
        let now = self.store.clock.now();
        let mut record = KeyRecord::new(id, sha256, DEFAULT_PLAN, None, now.to_timestamp());
        let expires =
            get_cell(Field::Expires).filter(|cell| !is_null(cell)).map(|date| normalize_date(date, is_day_first));
        let plan = Some(self.match_plan_name(get_cell(Field::Plan).unwrap_or(DEFAULT_PLAN)));
        let [plan, account, note] = [plan, account, get_cell(Field::Note)].map(|cell| cell.map(str::to_owned));
        KeyUpdate { plan, account, expires, note, limits: None }.apply_to(&mut record, &self.snapshot.config, now)?;
        Ok(record)
    }

    /// Returns the plan name that equals `cell` case-insensitively, or `cell` itself unless exactly one does.
    fn match_plan_name<'a>(&'a self, cell: &'a str) -> &'a str {
        let mut matching_names = self.snapshot.config.plans.keys().filter(|plan| plan.eq_ignore_ascii_case(cell));
        match (matching_names.next(), matching_names.next()) {
            (Some(plan), None) => plan,
            _ => cell,
        }
    }
}

/// Only restricts the key, so the strictest of several columns applies.
fn apply_status(record: &mut KeyRecord, status: RowStatus) {
    let expires = match status {
        RowStatus::Active | RowStatus::Revoked => None,
        RowStatus::Expired => Some(record.created - EXPIRY_MARGIN),
        RowStatus::ExpiresAt(timestamp) => Some(timestamp),
    };
    record.revoked |= status == RowStatus::Revoked;
    record.expires = record.expires.into_iter().chain(expires).min();
}
