//! The operator's policy files: the guardrail, and those that a sandbox may pick by name.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use sandgate_egress::Rules;
use sandgate_policies::{Ingress, Layer, PolicyFile, SourceError};

#[derive(Debug, Default)]
pub struct Catalog {
    guardrail: Option<Loaded>,
    files: BTreeMap<String, Loaded>,
    default: Option<String>,
}

#[derive(Debug)]
struct Loaded {
    layer: Arc<Layer>,
    ingress: Option<Ingress>,
}

impl Catalog {
    /// Reads every `NAME.toml` in `dir`. One bad file fails the whole load.
    pub fn load(
        dir: Option<&Path>,
        default: Option<&str>,
        guardrail: Option<&Path>,
    ) -> Result<Self, SourceError> {
        let mut catalog = Self { default: default.map(str::to_owned), ..Self::default() };
        if let Some(path) = guardrail {
            let file = Self::read(path)?;
            let layer = Self::enforceable(path, &file)?.into_guardrail();
            catalog.guardrail = Some(Loaded { layer: Arc::new(layer), ingress: file.ingress });
        }
        let Some(dir) = dir else { return Ok(catalog) };
        for entry in fs::read_dir(dir).map_err(|error| SourceError::new(dir, error))? {
            let path = entry.map_err(|error| SourceError::new(dir, error))?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
            // Editors keep their lock and backup files under hidden names.
            let Some(name) = name.filter(|name| !name.starts_with('.')) else { continue };
            let file = Self::read(&path)?;
            // A file that cannot be enforced is refused when a sandbox picks it. The default is
            // picked by all, so it is refused now.
            let layer = match default == Some(name) {
                true => Self::enforceable(&path, &file)?,
                false => file.compile().map_err(|error| SourceError::new(&path, error))?,
            };
            catalog
                .files
                .insert(name.to_owned(), Loaded { layer: Arc::new(layer), ingress: file.ingress });
        }
        match default {
            Some(name) if !catalog.has(name) => {
                Err(SourceError::new(dir, format!("default_policy needs a file {name}.toml here")))
            }
            _ => Ok(catalog),
        }
    }

    pub fn read(path: &Path) -> Result<PolicyFile, SourceError> {
        PolicyFile::load(path, &|path| fs::read(path))
    }

    /// Compiles `file`, and refuses it if this version could enforce only part of it.
    pub fn enforceable(path: &Path, file: &PolicyFile) -> Result<Layer, SourceError> {
        let layer = file.compile().map_err(|error| SourceError::new(path, error))?;
        Rules::check(&layer).map_err(|error| SourceError::new(path, error))?;
        Ok(layer)
    }

    /// The file for sandboxes that are created with no policy at all.
    pub fn default_name(&self) -> Option<&str> {
        self.default.as_deref()
    }

    /// The guardrail, the file and the sandbox's own rules, all of which must allow a flow. With
    /// neither of the last two, the public internet stands in. A file that has gone denies all.
    pub fn layers(&self, file: Option<&str>, own: Option<Layer>) -> Vec<Arc<Layer>> {
        let named = file.map(|name| match self.files.get(name) {
            Some(loaded) => loaded.layer.clone(),
            None => Arc::new(Layer::closed(&format!("{name}.toml is missing"))),
        });
        let own = own.or_else(|| file.is_none().then(Layer::public_internet)).map(Arc::new);
        self.guardrail.iter().map(|loaded| loaded.layer.clone()).chain(named).chain(own).collect()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// The `[ingress]` tables that bind a sandbox. A file that has gone closes every port.
    pub(crate) fn ingress(&self, file: Option<&str>) -> Vec<Ingress> {
        let closed = Ingress { ports: Some(Default::default()), access: None };
        let named = file.and_then(|name| {
            self.files.get(name).map_or(Some(closed), |loaded| loaded.ingress.clone())
        });
        self.guardrail.iter().filter_map(|loaded| loaded.ingress.clone()).chain(named).collect()
    }
}
