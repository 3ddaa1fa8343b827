//! The operator's policy files: the guardrail, and those that a sandbox may pick by name.

use std::{collections::BTreeMap, fs, path::Path};

use sandgate_egress::{Binding, Grants};
use sandgate_policies::{Ingress, Layer, PolicyFile, SourceError};

#[derive(Default)]
pub struct Catalog {
    guardrail: Option<Loaded>,
    files: BTreeMap<String, Loaded>,
    default: Option<String>,
}

struct Loaded {
    grants: Grants,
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
            let layer = file
                .compile()
                .and_then(Layer::into_guardrail)
                .map_err(|error| SourceError::new(path, error))?;
            catalog.guardrail =
                Some(Loaded { grants: with_secrets(layer, &file), ingress: file.ingress });
        }
        let Some(dir) = dir else { return Ok(catalog) };
        for entry in fs::read_dir(dir).map_err(|error| SourceError::new(dir, error))? {
            let path = entry.map_err(|error| SourceError::new(dir, error))?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
            // Editors keep their lock and backup files under hidden names.
            let Some(name) = name.filter(|name| !name.starts_with('.')) else { continue };
            let file = Self::read(&path)?;
            catalog.files.insert(
                name.to_owned(),
                Loaded { grants: Self::compile(&path, &file)?, ingress: file.ingress },
            );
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

    pub fn compile(path: &Path, file: &PolicyFile) -> Result<Grants, SourceError> {
        Ok(with_secrets(file.compile().map_err(|error| SourceError::new(path, error))?, file))
    }

    /// The file for sandboxes that are created with no policy at all.
    pub fn default_name(&self) -> Option<&str> {
        self.default.as_deref()
    }

    /// The guardrail, the file and the sandbox's own rules, all of which must allow a flow. With
    /// neither of the last two, the public internet stands in. A file that has gone denies all.
    pub fn grants(&self, file: Option<&str>, own: Option<Grants>) -> Grants {
        let named = file.map(|name| match self.files.get(name) {
            Some(loaded) => loaded.grants.clone(),
            None => Grants::closed(&format!("{name}.toml is missing")),
        });
        let own = own.or_else(|| file.is_none().then(|| Layer::public_internet().into()));
        let mut grants =
            self.guardrail.as_ref().map(|loaded| loaded.grants.clone()).unwrap_or_default();
        named.into_iter().chain(own).for_each(|more| grants.extend(more));
        grants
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

fn with_secrets(layer: Layer, file: &PolicyFile) -> Grants {
    Grants { bindings: file.secrets.iter().map(Binding::from_file).collect(), ..layer.into() }
}
