//! `sandgate ls` and `sandgate rm`.

use std::io::{self, Write};

use anyhow::bail;
use clap::Args;
use http::Method;
use jiff::Timestamp;
use serde_json::Value;

use super::{printable, server::Address};
use crate::table;

#[derive(Args)]
pub(crate) struct List {
    /// Only those in this state, such as running or paused
    #[arg(long)]
    state: Vec<String>,
    /// Print them as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    address: Address,
}

#[derive(Args)]
pub(crate) struct Remove {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    address: Address,
}

impl List {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (server, mut all) = (self.address.connect()?, Vec::new());
        for page in 1.. {
            let mut query = vec![("page", page.to_string()), ("pageSize", "200".into())];
            query.extend(self.state.iter().map(|state| ("state", state.clone())));
            let reply = server.get(&["sandboxes"], &query).await?;
            all.extend(reply["items"].as_array().into_iter().flatten().cloned());
            if reply["pagination"]["hasNextPage"] != true {
                break;
            }
        }
        if self.json {
            return Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&all)?)?);
        }
        Ok(table::print(
            ["ID", "STATE", "IMAGE", "AGE", "EXPIRES IN", "METADATA"],
            all.iter().map(row),
        )?)
    }
}

impl Remove {
    /// Goes on to the remaining sandboxes if one cannot be deleted.
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (server, mut failures) = (self.address.connect()?, Vec::new());
        for id in &self.ids {
            let deleted =
                server.send(server.request(Method::DELETE, &["sandboxes", id], &[])).await;
            failures.extend(deleted.err().map(|error| format!("{error:#}")));
        }
        if !failures.is_empty() {
            bail!("{}", failures.join("; "));
        }
        Ok(())
    }
}

fn row(sandbox: &Value) -> [String; 6] {
    let text = |value: &Value| printable(value.as_str().unwrap_or_default());
    let away = |field: &str| {
        let time: Option<Timestamp> = sandbox[field].as_str().and_then(|time| time.parse().ok());
        time.map_or("never".into(), |time| {
            span(time.duration_since(Timestamp::now()).as_secs().abs())
        })
    };
    let image = match &sandbox["snapshotId"] {
        Value::Null => text(&sandbox["image"]["uri"]),
        snapshot => format!("snapshot {}", text(snapshot)),
    };
    let labels = sandbox["metadata"].as_object().into_iter().flatten();
    let labels: Vec<_> =
        labels.map(|(key, value)| format!("{}={}", printable(key), text(value))).collect();
    [
        text(&sandbox["id"]),
        text(&sandbox["status"]["state"]),
        image,
        away("createdAt"),
        away("expiresAt"),
        labels.join(","),
    ]
}

fn span(seconds: i64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
