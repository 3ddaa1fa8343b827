//! A run's policy: the guardrail, a file and `--allow`, kept in step with the files.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail};
use sandgate_egress::{Binding, Egress, Grants, Rules, Sandbox};
use sandgate_policies::{Obstacle, PolicyFile};
use sandgate_runtime::{Mount, Origin};
use sandgate_server::Catalog;

use super::Options;
use crate::config::Config;

pub(super) struct RunPolicy {
    catalog: Arc<Catalog>,
    allow: Vec<String>,
    /// As the run began.
    first: Grants,
    /// What the sandbox can write to.
    writable: Vec<PathBuf>,
}

impl RunPolicy {
    pub(super) fn load(config: &Config, options: &Options) -> anyhow::Result<Self> {
        let default = config.policies.default_file().filter(|_| options.allow.is_empty());
        let catalog = Catalog::for_run(&config.policies, options.policy.clone().or(default))?;
        let mounts = config.sandboxes.mounts_with(options.mount.clone());
        let writable = mounts.into_iter().filter_map(|mount| match mount {
            Mount { origin: Origin::Host(path), read_only: false, .. } => Some(path),
            _ => None,
        });
        Ok(Self {
            first: grants(&catalog, &options.allow)?,
            catalog: Arc::new(catalog),
            allow: options.allow.clone(),
            writable: writable.collect(),
        })
    }

    pub(super) fn placeholders(&self) -> Vec<(String, String)> {
        self.first.placeholders()
    }

    /// Fails if an `--allow` would open nothing.
    pub(super) async fn first_rules(&self, egress: &Arc<Egress>) -> anyhow::Result<Rules> {
        let rules = egress.compile(self.first.clone()).await?;
        for text in &self.allow {
            let (target, ports) = PolicyFile::default().allow(text)?;
            match rules.policy().obstacle(Some(&target), &ports) {
                Some(Obstacle { file: Some(file), rule }) => {
                    bail!("--allow {text} would open nothing: {file} denies it ({rule})")
                }
                Some(Obstacle { rule, .. }) => bail!("--allow {text} would open nothing: {rule}"),
                None => {}
            }
        }
        Ok(rules)
    }

    /// Puts edits of the files in force, as a server does. Call it before the command starts.
    pub(super) fn follow(mut self, egress: Arc<Egress>, sandbox: Arc<Sandbox>) -> Following {
        let mut exposed = self.exposed_file();
        Following(tokio::spawn(async move {
            loop {
                self.catalog = self.catalog.clone().successor().await;
                // Hostile code must not write its own policy, or a secret's command, which root runs.
                if let Some(file) = exposed.take().or_else(|| self.exposed_file()) {
                    return eprintln!(
                        "sandgate: the policy has changed, but this run keeps its old rules, because \
                         the sandbox can write to {}; mount it with :ro, or keep it elsewhere",
                        file.display()
                    );
                }
                if let Err(error) = self.enforce(&egress, &sandbox).await {
                    eprintln!("sandgate: cannot take the new policy files: {error:#}");
                }
            }
        }))
    }

    async fn enforce(&self, egress: &Arc<Egress>, sandbox: &Arc<Sandbox>) -> anyhow::Result<()> {
        let rules =
            async { anyhow::Ok(egress.compile(grants(&self.catalog, &self.allow)?).await?) };
        match rules.await {
            Ok(rules) => Ok(egress.apply(sandbox, rules).await?),
            Err(error) => {
                let closed = Grants::closed("the new policy files cannot be enforced");
                egress.apply(sandbox, egress.compile(closed).await?).await?;
                Err(error.context("everything is denied"))
            }
        }
    }

    fn exposed_file(&self) -> Option<PathBuf> {
        let writable: Vec<_> = self.writable.iter().filter_map(|path| identity(path)).collect();
        // Another name of the file could be anywhere.
        let has_other_names = |file: &Path| fs::metadata(file).is_ok_and(|found| found.nlink() > 1);
        let is_exposed = |file: &&Path| has_other_names(file) || leads_through(file, &writable);
        self.catalog.sources().filter(|_| !writable.is_empty()).find(is_exposed).map(Path::to_owned)
    }
}

/// Edits are followed until this is dropped.
pub(super) struct Following(tokio::task::JoinHandle<()>);

impl Drop for Following {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn grants(catalog: &Catalog, allow: &[String]) -> anyhow::Result<Grants> {
    let mut file = match catalog.run_file().transpose()? {
        Some(file) => file,
        None if allow.is_empty() => return Ok(catalog.grants(None)),
        None => PolicyFile::empty("not in --allow"),
    };
    for text in allow {
        file.allow(text).context("--allow")?;
    }
    let bindings = file.secrets.iter().map(Binding::from_file).collect();
    Ok(catalog.grants(Some(Grants { bindings, ..file.compile()?.into() })))
}

/// Whether resolving `path` visits one of `places`, by any link on the way. True when in doubt.
fn leads_through(path: &Path, places: &[(u64, u64)]) -> bool {
    let Ok(path) = path::absolute(path) else { return true };
    path.ancestors().any(|step| {
        // A loop of links has no identity, which ends the recursion.
        identity(step).is_none_or(|found| places.contains(&found))
            || fs::read_link(step).is_ok_and(|to| leads_through(&step.with_file_name(to), places))
    })
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|found| (found.dev(), found.ino()))
}
