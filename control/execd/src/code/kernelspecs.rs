//! Choosing a kernel for a language.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::api::ApiError;

/// The kernel that ipykernel offers by default, for whichever Python runs the server. A kernel that
/// the image has registered is preferred to it.
const IMPLICIT_KERNEL: &str = "python3";

#[derive(Deserialize)]
pub(super) struct Kernelspecs {
    kernelspecs: BTreeMap<String, Installed>,
}

#[derive(Deserialize)]
struct Installed {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default)]
    language: String,
}

impl Kernelspecs {
    /// A kernel's own name is accepted in place of a language.
    pub(super) fn choose(&self, language: &str) -> Result<&str, ApiError> {
        let language = language.to_lowercase();
        let speaking = |language: &str| {
            let kernels = self.kernelspecs.iter();
            let able =
                kernels.filter(|(_, kernel)| kernel.spec.language.eq_ignore_ascii_case(language));
            able.map(|(name, _)| name).min_by_key(|&name| name == IMPLICIT_KERNEL)
        };
        let named = self.kernelspecs.get_key_value(&language).map(|(name, _)| name);
        let chosen = named
            .or_else(|| speaking(&language))
            .or_else(|| speaking("typescript").filter(|_| language == "javascript"));
        chosen.map(String::as_str).ok_or_else(|| {
            let offered =
                self.kernelspecs.values().map(|kernel| kernel.spec.language.to_lowercase());
            let offered = Vec::from_iter(offered.collect::<BTreeSet<_>>()).join(", ");
            ApiError::invalid(format!(
                "Jupyter has no kernel for {language:?}, only for: {offered}"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_closest_kernel_is_chosen() {
        let spec = |language| json!({"spec": {"language": language}});
        let installed = json!({"kernelspecs": {
            "python3": spec("python"), "venv": spec("python"), "ir": spec("R"),
            "deno": spec("typescript"), "jslab": spec("javascript"),
        }});
        let mut specs: Kernelspecs = serde_json::from_value(installed).expect("valid");
        for (language, kernel) in
            [("Python", "venv"), ("python3", "python3"), ("r", "ir"), ("javascript", "jslab")]
        {
            assert_eq!(specs.choose(language).ok(), Some(kernel));
        }
        specs.kernelspecs.remove("jslab");
        assert_eq!(specs.choose("javascript").ok(), Some("deno"));
    }
}
