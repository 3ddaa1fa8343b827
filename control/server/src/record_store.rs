//! Where the records of sandboxes are kept: in the node's database, or in a cluster.

use async_trait::async_trait;

use crate::{error::Error, model::record::Record, store::Store};

/// A write is durable when it returns.
#[async_trait]
pub trait RecordStore: Send + Sync + 'static {
    async fn all(&self) -> Result<Vec<Record>, Error>;

    async fn put(&self, record: &Record) -> Result<(), Error>;

    /// Succeeds if there is no such record.
    async fn delete(&self, id: &str) -> Result<(), Error>;
}

#[async_trait]
impl RecordStore for Store {
    async fn all(&self) -> Result<Vec<Record>, Error> {
        Ok(Store::all(self).await?)
    }

    async fn put(&self, record: &Record) -> Result<(), Error> {
        Ok(Store::put(self, record).await?)
    }

    async fn delete(&self, id: &str) -> Result<(), Error> {
        Ok(Store::delete(self, id).await?)
    }
}
