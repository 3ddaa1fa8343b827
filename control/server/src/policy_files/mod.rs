//! The operator's policy files: the guardrails, and those that a sandbox may pick by name.

mod changes;
mod copy;
mod last_good;
mod lease;
mod loaded;
mod stamps;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use changes::FileChange;
pub(crate) use copy::FileCopy;
use last_good::LastGood;
pub(crate) use loaded::LoadedFile;
use sandgate_egress::Grants;
use sandgate_policies::{Ingress, Layer, PolicyFile, SourceError};
use serde::{Deserialize, Serialize};
use stamps::Stamps;
use tokio::{task::spawn_blocking, time::sleep};

use crate::model::{record::Record, settings::Settings};

/// The files are polled this often, and a change is taken once two polls agree.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const EXPOSED: &str = "the sandbox can write to it; mount it with :ro, or keep it elsewhere";

#[derive(Clone, Default)]
pub struct PolicyPaths {
    /// Holds `NAME.toml` files.
    pub dir: Option<PathBuf>,
    /// The name of the file for sandboxes that are created with no policy at all.
    pub default: Option<String>,
    pub guardrail: Option<PathBuf>,
    /// Each tenant's guardrail, by the tenant's name.
    pub tenant_guardrails: BTreeMap<String, PathBuf>,
}

/// Says whether a sandbox can write to a path.
type IsExposed = Arc<dyn Fn(&Path) -> bool + Send + Sync>;

/// The policy files as they were at one time.
#[derive(Default)]
pub struct Catalog {
    paths: PolicyPaths,
    run_file: Option<PathBuf>,
    is_exposed: Option<IsExposed>,
    last_good: Option<LastGood>,
    loaded: BTreeMap<Role, Arc<LoadedFile>>,
    /// The files that have an error and no earlier rules. Each denies everything.
    unloaded: BTreeMap<Role, Arc<LoadedFile>>,
    /// Why files could not be read. Each keeps the rules that it had before, if any.
    pub(crate) problems: Vec<SourceError>,
    /// How the files differ from the catalog before, or at a start from their last good copies.
    pub(crate) changes: Vec<FileChange>,
    stamps: Stamps,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    Guardrail,
    TenantGuardrail(String),
    Named(String),
}

impl Catalog {
    /// One bad file fails the whole load.
    pub fn load(paths: PolicyPaths) -> Result<Self, SourceError> {
        Self { paths, ..Self::default() }.reloaded().fail_on_problem()
    }

    /// For a server, which must start even if one tenant's file is broken. A broken file gets its
    /// last good copy from the directory `store`, or else denies everything.
    pub fn open(paths: PolicyPaths, store: Option<PathBuf>) -> Result<Self, SourceError> {
        let last_good = store.map(LastGood::new);
        let loaded = last_good.iter().flat_map(LastGood::load).collect();
        let earlier = Self { paths, last_good, loaded, ..Self::default() };
        // At the first start, a missing directory or default file is a mistake in the
        // configuration.
        if earlier.last_good.as_ref().is_some_and(LastGood::is_new) {
            let mut problems = Vec::new();
            earlier.named_files(&mut problems);
            if let Some(problem) = problems.into_iter().next() {
                return Err(problem);
            }
        }
        let mut catalog = earlier.reloaded();
        if catalog.unloaded.contains_key(&Role::Guardrail) {
            // Without the guardrail no sandbox can be served. It is read first, so its problem is
            // the first.
            return Err(catalog.problems.remove(0));
        }
        catalog.accept(&earlier);
        Ok(catalog)
    }

    /// For `sandgate run`: the guardrail and `file`, and no other.
    pub fn for_run(paths: &PolicyPaths, file: Option<PathBuf>) -> Result<Self, SourceError> {
        let paths = PolicyPaths { guardrail: paths.guardrail.clone(), ..PolicyPaths::default() };
        Self { paths, run_file: file, ..Self::default() }.reloaded().fail_on_problem()
    }

    /// Never reads a file again for which `is_exposed` holds. A sandbox that can write to it could
    /// otherwise choose its own rules, includes, and secret commands, which run as root.
    pub fn freezing(self, is_exposed: impl Fn(&Path) -> bool + Send + Sync + 'static) -> Self {
        Self { is_exposed: Some(Arc::new(is_exposed)), ..self }
    }

    /// Each file's `[ingress]`.
    pub fn ingress_tables(&self) -> impl Iterator<Item = (&Path, &Ingress)> {
        self.loaded.values().filter_map(|file| Some((file.path.as_path(), file.ingress.as_ref()?)))
    }

    pub fn read(path: &Path) -> Result<PolicyFile, SourceError> {
        PolicyFile::load(path, &|path| fs::read(path))
    }

    /// The file of [`Self::for_run`], as it was last loaded.
    pub fn run_file(&self) -> Option<Result<PolicyFile, SourceError>> {
        let path = self.run_file.as_ref()?;
        Some(match self.loaded.get(&Role::of_run()) {
            Some(loaded) => loaded.parse_again(),
            None => Ok(PolicyFile::empty(&format!("{} is missing", path.display()))),
        })
    }

    /// Every file that the rules came from, with the includes.
    pub fn sources(&self) -> impl Iterator<Item = &Path> {
        self.loaded.values().flat_map(|loaded| &loaded.texts).map(|(path, _)| path.as_path())
    }

    /// The file for sandboxes that are created with no policy at all.
    pub fn default_name(&self) -> Option<&str> {
        self.paths.default.as_deref()
    }

    /// The guardrail and `own`, both of which must allow a flow.
    pub fn grants(&self, own: Option<Grants>) -> Grants {
        combine(self.applying(None, None), own)
    }

    /// Waits until the files have changed, and have settled. Polling with `stat`, unlike inotify,
    /// sees through any chain of links, and works on network and shared file systems.
    pub async fn successor(self: Arc<Self>) -> Arc<Self> {
        if self.stamps.is_empty() {
            return std::future::pending().await;
        }
        let mut seen = self.stamps.clone();
        loop {
            sleep(POLL_INTERVAL).await;
            let current = self.clone();
            let before = seen.clone();
            let poll = move || {
                let now = current.stamps.restat();
                let has_settled = now != current.stamps && now == before;
                let reloaded = has_settled.then(|| current.reloaded());
                // A file that changed while the others were read must settle again.
                let mut next = reloaded.filter(|next| next.stamps.restat() == next.stamps);
                if let Some(next) = &mut next {
                    next.accept(&current);
                }
                (now, next)
            };
            match spawn_blocking(poll).await {
                Ok((_, Some(next))) => return Arc::new(next),
                Ok((now, None)) => seen = now,
                Err(_) => {}
            }
        }
    }

    /// Whether the sandbox's tenant may use its policy file. The file need not exist.
    pub fn may_use(&self, settings: &Settings, record: &Record) -> bool {
        let tenant = record.policy_tenant().and_then(|name| settings.tenant(name));
        record.policy_file.as_ref().is_none_or(|name| {
            self.default_name() == Some(name)
                || tenant.is_none_or(|tenant| tenant.policies.contains(name))
        })
    }

    pub(crate) fn files_of(&self, record: &Record) -> Vec<(Role, Option<Arc<LoadedFile>>)> {
        self.applying(record.policy_tenant(), record.policy_file.as_deref())
    }

    /// The files that apply to a sandbox, the most specific last. `None` is a named file that is
    /// missing.
    fn applying(
        &self,
        tenant: Option<&str>,
        file: Option<&str>,
    ) -> Vec<(Role, Option<Arc<LoadedFile>>)> {
        let get = |role: &Role| self.loaded.get(role).or(self.unloaded.get(role)).cloned();
        let tenant = tenant.map(|name| Role::TenantGuardrail(name.to_owned()));
        let guardrails = [Role::Guardrail].into_iter().chain(tenant);
        (guardrails.filter(|role| get(role).is_some()))
            .chain(file.map(|name| Role::Named(name.to_owned())))
            .map(|role| (role.clone(), get(&role)))
            .collect()
    }

    /// Why a sandbox under these files would be denied everything.
    pub(crate) fn deny_all_reason(
        &self,
        tenant: Option<&str>,
        file: Option<&str>,
    ) -> Option<String> {
        self.applying(tenant, file).into_iter().find_map(|(role, loaded)| match loaded {
            None => Some(role.missing()),
            Some(loaded) => self.unloaded.contains_key(&role).then(|| loaded.origin().to_owned()),
        })
    }

    /// Why some files keep older rules, and which of `records` are closed because their file has
    /// gone. A problem that concerns a tenant comes with one of its sandboxes.
    pub(crate) fn problems_for(
        &self,
        records: Vec<Arc<Record>>,
    ) -> Vec<(Option<Arc<Record>>, String)> {
        let mut orphans = BTreeMap::new();
        for record in records.into_iter().filter(|record| !record.status.state.has_ended()) {
            if let Some(name) = record.policy_file.clone().filter(|name| !self.has(name)) {
                orphans.insert((Role::Named(name), record.tenant.clone()), record);
            }
        }
        let missing = orphans.into_iter().map(|((role, tenant), record)| {
            let whose = tenant.map_or("its".into(), |tenant| format!("{tenant}'s"));
            let problem = format!("{}, so {whose} sandboxes are denied everything", role.missing());
            (Some(record), problem)
        });
        self.problems.iter().map(|problem| (None, problem.to_string())).chain(missing).collect()
    }

    /// Whether the file is there, even if it has an error.
    pub(crate) fn has(&self, name: &str) -> bool {
        let role = Role::Named(name.to_owned());
        self.loaded.contains_key(&role) || self.unloaded.contains_key(&role)
    }

    /// The names of the files in `policy_dir` that have loaded.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.loaded.keys().filter_map(|role| match role {
            Role::Named(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// Reads every file again. An unchanged file keeps its `Arc`, so that callers can detect a
    /// change by comparing pointers.
    fn reloaded(&self) -> Self {
        let mut next = Self {
            paths: self.paths.clone(),
            run_file: self.run_file.clone(),
            is_exposed: self.is_exposed.clone(),
            last_good: self.last_good.clone(),
            ..Self::default()
        };
        if let Some(path) = &self.paths.guardrail {
            next.add(self, Role::Guardrail, path);
        }
        for (tenant, path) in &self.paths.tenant_guardrails {
            next.add(self, Role::TenantGuardrail(tenant.clone()), path);
        }
        if let Some(dir) = &self.paths.dir {
            next.stamps.add(dir);
            for name in self.named_files(&mut next.problems) {
                let path = dir.join(format!("{name}.toml"));
                next.add(self, Role::Named(name), &path);
            }
        }
        if let Some(path) = &self.run_file {
            next.add_run_file(self, path);
        }
        next
    }

    fn add(&mut self, earlier: &Self, role: Role, path: &Path) {
        let old = earlier.loaded.get(&role).filter(|old| old.path == path);
        let read = LoadedFile::read(&role, path, |path| {
            if !earlier.is_frozen(path) {
                return self.stamps.read_finished(path);
            }
            self.stamps.add(path);
            if earlier.stamps.has_changed(path) {
                tracing::warn!("ignoring an edit of {}: {EXPOSED}", path.display());
            }
            let known = old.and_then(|old| loaded::text_of(&old.texts, path).ok());
            known.ok_or_else(|| io::Error::other(EXPOSED))
        });
        match read.and_then(|new| new.unless_truncated(old.map(|old| &**old))) {
            Ok(new) => {
                let unchanged = old.filter(|old| old.texts == new.texts).cloned();
                self.loaded.insert(role, unchanged.unwrap_or_else(|| Arc::new(new)));
            }
            Err(problem) => {
                self.problems.push(problem);
                if let Some(old) = old {
                    self.loaded.insert(role, old.clone());
                } else {
                    let closed = earlier.unloaded.get(&role).cloned();
                    let closed = closed.unwrap_or_else(|| Arc::new(LoadedFile::closed(path)));
                    self.unloaded.insert(role, closed);
                }
            }
        }
    }

    fn add_run_file(&mut self, earlier: &Self, path: &Path) {
        let role = Role::of_run();
        let is_first_load = earlier.stamps.is_empty();
        if is_first_load {
            // A file that is named on the command line is complete, even if its writer still holds
            // it open as a temporary file.
            match LoadedFile::read(&role, path, |path| self.stamps.read(path)) {
                Ok(loaded) => drop(self.loaded.insert(role, Arc::new(loaded))),
                Err(problem) => self.problems.push(problem),
            }
        } else if !earlier.stamps.follows(path) {
            // A preset or a pipe cannot be read again, so keep its rules.
            self.loaded.extend(earlier.loaded.get(&role).map(|old| (role.clone(), old.clone())));
        } else {
            self.stamps.add(path);
            if earlier.is_frozen(path) || path.exists() {
                self.add(earlier, role, path);
            }
        }
    }

    fn is_frozen(&self, path: &Path) -> bool {
        self.is_exposed.as_ref().is_some_and(|is_exposed| is_exposed(path))
    }

    /// The names in `policy_dir`, or those that it had if it cannot be listed.
    fn named_files(&self, problems: &mut Vec<SourceError>) -> BTreeSet<String> {
        let Some(dir) = &self.paths.dir else { return BTreeSet::new() };
        let names = list(dir).unwrap_or_else(|error| {
            problems.push(SourceError::new(dir, error));
            self.names().map(str::to_owned).collect()
        });
        if let Some(name) = self.paths.default.as_ref().filter(|name| !names.contains(*name)) {
            let cause = format!("default_policy needs a file {name}.toml here");
            problems.push(SourceError::new(dir, cause));
        }
        names
    }

    fn fail_on_problem(mut self) -> Result<Self, SourceError> {
        if self.problems.is_empty() { Ok(self) } else { Err(self.problems.remove(0)) }
    }

    /// Stores and logs what has changed since `earlier`, before this catalog takes its place.
    fn accept(&mut self, earlier: &Self) {
        if let Some(last_good) = &self.last_good {
            // The files of the very first start are no change.
            if !(earlier.stamps.is_empty() && last_good.is_new()) {
                self.changes = changes::between(&earlier.loaded, &self.loaded);
            }
            last_good.update(&earlier.loaded, &self.loaded);
        }
        for problem in &self.problems {
            tracing::error!("keeping the old rules: {problem}");
        }
        for closed in self.unloaded.values() {
            tracing::error!("denying its sandboxes everything: {}", closed.origin());
        }
    }
}

impl PolicyPaths {
    pub fn default_file(&self) -> Option<PathBuf> {
        Some(self.dir.as_ref()?.join(format!("{}.toml", self.default.as_ref()?)))
    }
}

impl Role {
    /// A run has no `policy_dir`, so its one file needs no name.
    fn of_run() -> Self {
        Self::Named(String::new())
    }

    /// The kind of file and its name, as the API gives them.
    pub(crate) fn describe(self) -> (&'static str, String) {
        match self {
            Self::Guardrail => ("guardrail", String::new()),
            Self::TenantGuardrail(tenant) => ("tenant guardrail", tenant),
            Self::Named(name) => ("policy", name),
        }
    }

    fn missing(&self) -> String {
        match self {
            Self::Named(name) => format!("{name}.toml is missing"),
            Self::Guardrail | Self::TenantGuardrail(_) => "the guardrail is missing".into(),
        }
    }
}

/// Joins the files' rules and the sandbox's own. With neither a named file nor rules of its own, a
/// sandbox gets the public internet. A missing file denies everything.
pub(crate) fn combine(files: Vec<(Role, Option<Arc<LoadedFile>>)>, own: Option<Grants>) -> Grants {
    let is_named = files.iter().any(|(role, _)| matches!(role, Role::Named(_)));
    let own = own.or_else(|| (!is_named).then(|| Layer::public_internet().into()));
    let mut grants = Grants::default();
    for (role, loaded) in files {
        let closed = || Grants::closed(&role.missing());
        grants.extend(loaded.map_or_else(closed, |loaded| loaded.grants.clone()));
    }
    grants.extend(own.unwrap_or_default());
    grants
}

fn list(dir: &Path) -> io::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        let name = name.to_str().and_then(|name| name.strip_suffix(".toml"));
        // Editors keep their lock and backup files under hidden names.
        names.extend(name.filter(|name| !name.starts_with('.')).map(str::to_owned));
    }
    Ok(names)
}
