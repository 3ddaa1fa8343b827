//! The writing side of the database, and its limits.

use std::{fs::File, os::unix::fs::OpenOptionsExt, path::Path, time::Duration};

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};

use super::{Entry, Error, Settings};

/// SQLite's `user_version`.
pub(super) const FORMAT: u32 = 1;
/// A sandbox with more than one part in this many of a full log makes the room itself.
const FAIR_SHARE: i64 = 10;
/// One part in this many goes at a time.
const TRIM: i64 = 20;

pub(super) struct Store {
    connection: Connection,
    max_size: u64,
    max_age: Duration,
}

impl Store {
    pub(super) fn open(path: &Path, settings: &Settings) -> Result<Self, Error> {
        // SQLite gives its journal files the same mode.
        let created = File::options().create(true).append(true).mode(0o600).open(path);
        drop(created.map_err(|error| Error::File(path.to_owned(), error))?);
        let mut connection = Connection::open(path)?;
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if format > FORMAT {
            return Err(Error::TooNew(format));
        }
        connection.pragma_update(None, "auto_vacuum", "incremental")?;
        connection.pragma_update(None, "journal_mode", "wal")?;
        connection.pragma_update(None, "journal_size_limit", 4 << 20)?;
        // A power cut may take the last entries, and cannot damage the file.
        connection.pragma_update(None, "synchronous", "normal")?;
        if format == 0 {
            let transaction = connection.transaction()?;
            transaction.execute_batch(include_str!("format-1.sql"))?;
            transaction.pragma_update(None, "user_version", FORMAT)?;
            transaction.commit()?;
        }
        Ok(Self { connection, max_size: settings.max_size, max_age: settings.max_age })
    }

    /// Stores all of `entries` and gives them their ids, or does neither.
    pub(super) fn append(&mut self, entries: &mut [Entry]) -> Result<(), Error> {
        let transaction = self.connection.transaction()?;
        let mut insert =
            transaction.prepare_cached("INSERT INTO flows VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")?;
        let mut ids = Vec::with_capacity(entries.len());
        for entry in &*entries {
            ids.push(insert.insert(params![
                entry.time.as_microsecond(),
                entry.sandbox,
                entry.owner,
                entry.kind.as_str(),
                entry.verdict.as_str(),
                entry.count.cast_signed(),
                serde_json::to_string(entry)?,
            ])?);
        }
        drop(insert);
        transaction.commit()?;
        entries.iter_mut().zip(ids).for_each(|(entry, id)| entry.id = Some(id.cast_unsigned()));
        Ok(())
    }

    /// Removes what is too old at `now`, and then what does not fit.
    pub(super) fn trim(&mut self, now: Timestamp) -> Result<(), Error> {
        let age = i64::try_from(self.max_age.as_micros()).unwrap_or(i64::MAX);
        let oldest = now.as_microsecond().saturating_sub(age);
        self.connection.prepare_cached("DELETE FROM flows WHERE time < ?")?.execute([oldest])?;
        while self.bytes_in("page_count")? - self.bytes_in("freelist_count")? > self.max_size
            && self.make_room()?
        {}
        if self.bytes_in("page_count")? > self.max_size {
            // It frees one page for each row that is read.
            self.connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
        }
        Ok(())
    }

    /// False if nothing was left to remove.
    fn make_room(&self) -> Result<bool, Error> {
        // Strangers count as one, or a flood could spread itself over made-up sandboxes.
        let count = |query| self.connection.query_row(query, [], |row| row.get::<_, i64>(0));
        let total = count("SELECT count(*) FROM flows")?;
        let strangers = count("SELECT count(*) FROM flows WHERE owner IS NULL")?;
        let largest = "SELECT sandbox, count(*) AS held FROM flows GROUP BY sandbox ORDER BY held DESC LIMIT 1";
        let largest: Option<(String, i64)> =
            self.connection.query_row(largest, [], |row| row.try_into()).optional()?;
        let Some((sandbox, held)) = largest else { return Ok(false) };
        let (whose, sandbox) = match held.max(strangers) > total / FAIR_SHARE {
            true if strangers > held => ("owner IS ?1", None),
            true => ("sandbox = ?1", Some(sandbox)),
            false => ("?1 IS NULL", None),
        };
        let delete = format!(
            "DELETE FROM flows WHERE id IN (SELECT id FROM flows WHERE {whose} ORDER BY id LIMIT ?2)"
        );
        Ok(self.connection.execute(&delete, params![sandbox, total / TRIM + 1])? > 0)
    }

    fn bytes_in(&self, pages: &str) -> Result<u64, Error> {
        let ask =
            |pragma| self.connection.pragma_query_value(None, pragma, |row| row.get::<_, u32>(0));
        Ok(u64::from(ask(pages)?) * u64::from(ask("page_size")?))
    }
}
