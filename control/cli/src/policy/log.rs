//! Reads flow logs: one flow a line, or the pages and lists that the API gives.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail};
use sandgate_policies::{Observations, Observed, Source};
use serde::Deserialize;
use serde_json::{Deserializer, Value};

pub(super) fn read(paths: &[PathBuf]) -> anyhow::Result<Observations> {
    let mut flows = Observations::new();
    for path in paths {
        let bytes = bytes(path).with_context(|| format!("cannot read {}", path.display()))?;
        add(path, Source::new(path, &bytes).text(), &mut flows)?;
    }
    Ok(flows)
}

fn bytes(path: &Path) -> io::Result<Vec<u8>> {
    if path != Path::new("-") {
        return fs::read(path);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).map(|_| bytes)
}

fn add(path: &Path, text: &str, flows: &mut Observations) -> anyhow::Result<()> {
    let (name, mut values) = (path.display(), Deserializer::from_str(text).into_iter::<Value>());
    let mut has_more = false;
    while let Some(value) = values.next() {
        let read = values.byte_offset();
        if let Ok(page) = &value {
            has_more = !page["next"].is_null();
        }
        let items = match value {
            Ok(Value::Array(items)) => items,
            Ok(mut value) => match value.get_mut("items").map(Value::take) {
                Some(Value::Array(items)) => items,
                _ => vec![value],
            },
            // The log may still be growing, or its writer may have been killed.
            Err(error) if error.is_eof() && read > 0 && !text[read..].trim().contains('\n') => {
                eprintln!(
                    "{name}:{}: warning: the last line is cut short, and was skipped",
                    error.line()
                );
                break;
            }
            Err(error) => {
                bail!("{name}:{}: a flow log has one JSON object a line: {error}", error.line())
            }
        };
        for item in items {
            let flow = Observed::deserialize(&item).map_err(|error| {
                let cause = error.to_string();
                anyhow!(
                    "{name}:{}: this is not a flow: {}",
                    text[..read].lines().count(),
                    cause.escape_debug()
                )
            })?;
            let seen = flows.entry(flow).or_default();
            *seen = seen.saturating_add(item["count"].as_u64().unwrap_or(1));
        }
    }
    if has_more {
        eprintln!("{name}: warning: the last page has a `next`, so the server has more flows");
    }
    Ok(())
}
