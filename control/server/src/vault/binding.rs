//! One of OpenSandbox's credential bindings, and what it means to egress. No message here quotes a
//! field that could hold a value.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use sandgate_egress::{Binding, Credential, Form, HeaderRule, Substitution};
use sandgate_policies::{Place, Scheme, Scope, is_injectable_header};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

const MAX_ENTRIES: usize = 64;
const MAX_PLACEHOLDER: usize = 1024;

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct BindingSpec {
    pub name: String,
    r#match: Match,
    auth: Auth,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Match {
    hosts: Vec<String>,
    #[serde(default = "default_schemes")]
    #[schema(value_type = Vec<String>)]
    schemes: Vec<Scheme>,
    /// OpenSandbox has deprecated it: the scheme decides the port.
    #[serde(default, skip_serializing_if = "never_stored")]
    ports: Vec<u16>,
    #[serde(default = "default_methods")]
    methods: Vec<String>,
    #[serde(default = "default_paths")]
    paths: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Auth {
    r#type: Option<Kind>,
    credential: Option<String>,
    name: Option<String>,
    headers: Option<Vec<Header>>,
    substitutions: Option<Vec<Swap>>,
}

#[derive(Clone, Copy, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
enum Kind {
    Bearer,
    Basic,
    ApiKey,
    CustomHeaders,
    Passthrough,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    credential: String,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Swap {
    credential: String,
    placeholder: String,
    #[schema(value_type = Vec<String>)]
    r#in: Vec<Place>,
}

impl BindingSpec {
    pub(super) fn scope(&self) -> Result<Scope, String> {
        let Match { hosts, schemes, ports, methods, paths } = &self.r#match;
        if ports.iter().any(|port| ![80, 443].contains(port)) {
            return Err("match.ports may hold only 80 and 443".into());
        }
        let lengths = [hosts.len(), schemes.len(), ports.len(), methods.len(), paths.len()];
        if lengths.iter().any(|length| *length > MAX_ENTRIES) {
            return Err(format!("a list in match may have {MAX_ENTRIES} entries"));
        }
        Scope::from_binding(hosts, schemes, methods, paths)
            .map_err(|cause| format!("match.{cause}"))
    }

    pub(super) fn compile(
        &self,
        find: impl Fn(&str) -> Option<Arc<Credential>>,
    ) -> Result<Binding, String> {
        let Auth { r#type, credential, name, headers, substitutions } = &self.auth;
        let find = |field: &str, name: &str| {
            find(name)
                .ok_or_else(|| format!("{field}.credential names no credential of this vault"))
        };
        let header = |field: &str, name: &str, form, credential: &str| {
            let name = name.parse().ok().filter(|_| is_injectable_header(name));
            let name = name
                .ok_or_else(|| format!("{field}.name is not a header that can carry a secret"))?;
            Ok::<_, String>(HeaderRule { name, form, credential: find(field, credential)? })
        };
        let rules = match (r#type, credential, name, headers) {
            (Some(Kind::Bearer), Some(credential), None, None) => {
                vec![header("auth", AUTHORIZATION.as_str(), Form::Bearer, credential)?]
            }
            (Some(Kind::Basic), Some(credential), None, None) => {
                vec![header("auth", AUTHORIZATION.as_str(), Form::Basic, credential)?]
            }
            (Some(Kind::ApiKey), Some(credential), Some(name), None) => {
                vec![header("auth", name, Form::Verbatim, credential)?]
            }
            (Some(Kind::CustomHeaders), None, None, Some(headers))
                if (1..=MAX_ENTRIES).contains(&headers.len()) =>
            {
                (headers.iter().enumerate())
                    .map(|(at, entry)| {
                        header(
                            &format!("auth.headers[{at}]"),
                            &entry.name,
                            Form::Verbatim,
                            &entry.credential,
                        )
                    })
                    .collect::<Result<_, _>>()?
            }
            (Some(Kind::Passthrough), None, None, None) => Vec::new(),
            (Some(Kind::Bearer | Kind::Basic), ..) => {
                return Err("this auth type takes `credential` alone".into());
            }
            (Some(Kind::ApiKey), ..) => {
                return Err("apiKey takes `name` and `credential` alone".into());
            }
            (Some(Kind::CustomHeaders), ..) => {
                return Err(format!("customHeaders takes 1 to {MAX_ENTRIES} `headers` alone"));
            }
            (Some(Kind::Passthrough), ..) => {
                return Err("passthrough takes only `substitutions`".into());
            }
            (None, ..) => {
                return Err(
                    "auth.type is required, since exchange sources are not implemented".into()
                );
            }
        };
        if (1..rules.len())
            .any(|at| rules[..at].iter().any(|earlier| earlier.name == rules[at].name))
        {
            return Err("auth.headers names one header twice".into());
        }

        let swaps = substitutions.as_deref().unwrap_or_default();
        let swap = |(at, swap): (usize, &Swap)| {
            let field = format!("auth.substitutions[{at}]");
            let clashes = |other: &Swap| {
                other.placeholder == swap.placeholder
                    && other.r#in.iter().any(|place| swap.r#in.contains(place))
            };
            if swap.r#in.len() > MAX_ENTRIES {
                return Err(format!("{field}.in may have {MAX_ENTRIES} entries"));
            }
            if at >= MAX_ENTRIES
                || !(1..=MAX_PLACEHOLDER).contains(&swap.placeholder.len())
                || swap.r#in.is_empty()
                || swaps[..at].iter().any(clashes)
            {
                return Err(format!(
                    "{field} needs a place, and a placeholder of its own of up to {MAX_PLACEHOLDER} bytes; a binding may have {MAX_ENTRIES}"
                ));
            }
            Ok(Substitution {
                placeholder: swap.placeholder.clone(),
                places: swap.r#in.clone(),
                credential: find(&field, &swap.credential)?,
            })
        };
        let swaps = swaps.iter().enumerate().map(swap).collect::<Result<_, _>>()?;
        Ok(Binding::new(&self.name, self.scope()?, rules, swaps))
    }

    pub(super) fn uses(&self, name: &str) -> bool {
        let Auth { credential, headers, substitutions, .. } = &self.auth;
        let in_headers = headers.iter().flatten().map(|header| &header.credential);
        let in_swaps = substitutions.iter().flatten().map(|swap| &swap.credential);
        credential.iter().chain(in_headers).chain(in_swaps).any(|used| used == name)
    }

    pub(super) fn describe(&self, revision: u64) -> Value {
        let mut auth = json!({"type": self.auth.r#type});
        if let Some(name) = &self.auth.name {
            auth["name"] = json!(name);
        }
        json!({"name": self.name, "revision": revision, "match": self.r#match, "auth": auth})
    }
}

/// Unlike `skip_serializing`, this leaves the field in the API's description.
fn never_stored(_: &[u16]) -> bool {
    true
}

fn default_schemes() -> Vec<Scheme> {
    vec![Scheme::Https]
}

fn default_methods() -> Vec<String> {
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"].map(String::from).into()
}

fn default_paths() -> Vec<String> {
    vec!["/*".into()]
}
