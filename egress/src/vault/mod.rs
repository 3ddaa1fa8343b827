//! A sandbox's secrets, and the requests that each is bound to.

mod credential;
mod inject;
mod oauth;
mod secret;
mod sigv4;
mod source;
mod upload;

use std::{collections::HashSet, sync::Arc};

use arc_swap::ArcSwapOption;
pub use credential::Credential;
use credential::Origin;
pub(crate) use credential::Unavailable;
use http::{HeaderName, header::AUTHORIZATION};
use hyper::body::Body as _;
pub(crate) use inject::{buffered_length, inject};
use sandgate_policies::{
    Auth, AwsSigV4, Host, HostPattern, Place, PortSet, Protocol, Rank, Request, RequestHead, Scope,
    SecretRule,
};
pub use secret::Secret;
pub(crate) use upload::Recipient;

use crate::{Unenforceable, connections::Claim, scrub::Replacer, web::body::Body};

/// Holds the key that secrets are stored under. No source command inherits it.
pub const KEY_VARIABLE: &str = "SANDGATE_VAULT_KEY";
const RETIRED_BYTES: usize = 16 << 10;
const MAX_RETIRED_HOSTS: usize = 256;

/// What to add to which requests.
pub struct Binding {
    name: String,
    scope: Scope,
    headers: Vec<HeaderRule>,
    substitutions: Vec<Substitution>,
    signer: Option<(AwsSigV4, Arc<Credential>)>,
    /// It applies beside the best match, and does not compete to be it.
    additive: bool,
    /// Otherwise it was put in the sandbox's vault through the API.
    pub(crate) is_from_file: bool,
    /// A variable for the sandbox, and the stand-in that it holds.
    variable: Option<(String, String)>,
}

pub struct HeaderRule {
    pub name: HeaderName,
    pub form: Form,
    pub credential: Arc<Credential>,
}

#[derive(Clone, Copy)]
pub enum Form {
    Verbatim,
    Bearer,
    Basic,
}

pub struct Substitution {
    pub placeholder: String,
    pub places: Vec<Place>,
    pub credential: Arc<Credential>,
}

#[derive(Default)]
pub(crate) struct Vault {
    bindings: Vec<Arc<Binding>>,
    /// Values that were rotated or deleted, newest first. An origin may still echo them.
    retired: Vec<Secret>,
    /// The hosts that they may have gone to, and that have no binding now. Newest first.
    retired_hosts: Vec<HostPattern>,
    masks: ArcSwapOption<(u64, Arc<Replacer>)>,
}

impl Binding {
    pub fn new(
        name: &str,
        scope: Scope,
        headers: Vec<HeaderRule>,
        substitutions: Vec<Substitution>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            scope,
            headers,
            substitutions,
            signer: None,
            additive: false,
            is_from_file: false,
            variable: None,
        }
    }

    /// Share the result among all sandboxes of the file, so that its source is asked once for all.
    pub fn from_file(rule: &SecretRule) -> Arc<Self> {
        let (name, source) = (&rule.name, rule.source.clone());
        let origin = match &rule.auth {
            Auth::Oauth2(client) => {
                Origin::OAuth2(client.clone(), Credential::new(name, Origin::Text(source)))
            }
            Auth::AwsSigv4(AwsSigV4 { access_key_id: None, .. }) => Origin::AwsSession(source),
            _ => Origin::Text(source),
        };
        let credential = Credential::new(name, origin);
        let mut binding = Self::new(name, rule.scope.clone(), Vec::new(), Vec::new());
        let header = |name, form| HeaderRule { name, form, credential: credential.clone() };
        match &rule.auth {
            Auth::Bearer | Auth::Oauth2(_) => {
                binding.headers.push(header(AUTHORIZATION, Form::Bearer))
            }
            Auth::Basic => binding.headers.push(header(AUTHORIZATION, Form::Basic)),
            // The name was checked when the file was read.
            Auth::Header(name) => {
                binding.headers.extend(name.parse().map(|name| header(name, Form::Verbatim)))
            }
            Auth::AwsSigv4(signer) => binding.signer = Some((signer.clone(), credential.clone())),
            Auth::Placeholder => {}
        }
        if let Some((variable, places)) = &rule.placeholder {
            let safe_name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
            let placeholder = format!("sandgate-{safe_name}-placeholder");
            binding.variable = Some((variable.clone(), placeholder.clone()));
            binding.substitutions.push(Substitution {
                placeholder,
                places: places.clone(),
                credential,
            });
        }
        binding.additive = rule.is_additive();
        binding.is_from_file = true;
        Arc::new(binding)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// How much of `request`'s body must be read before it can be sent, if it has to be read whole.
    pub(crate) fn whole_body_limit(&self, request: &http::Request<Body>) -> Option<usize> {
        let signed = self.signer.as_ref().and_then(|_| sigv4::hashed_body_limit(request));
        let swaps_body = self.substitutions.iter().any(|swap| swap.places.contains(&Place::Body));
        signed
            .or_else(|| inject::buffered_length(request).filter(|_| swaps_body))
            .filter(|_| !request.body().is_end_stream())
    }

    pub(crate) fn variable(&self) -> Option<(String, String)> {
        self.variable.clone()
    }

    pub(crate) fn uses(&self, credential: &Arc<Credential>) -> bool {
        self.credentials().any(|own| own.is_version_of(credential))
    }

    fn rank(&self, claim: &Claim, line: Request) -> Option<Rank> {
        self.scope.rank(claim.host.as_ref()?, claim.protocol, claim.destination.port(), line)
    }

    pub(crate) fn credentials(&self) -> impl Iterator<Item = &Arc<Credential>> {
        let in_headers = self.headers.iter().map(|rule| &rule.credential);
        in_headers
            .chain(self.substitutions.iter().map(|swap| &swap.credential))
            .chain(self.signer.iter().map(|(_, key)| key))
    }
}

impl Vault {
    pub(crate) fn new(bindings: Vec<Arc<Binding>>) -> Result<Self, Unenforceable> {
        let rivals: Vec<_> = bindings.iter().filter(|binding| !binding.additive).collect();
        for (at, one) in rivals.iter().enumerate() {
            if let Some(other) = rivals[..at].iter().find(|other| other.scope.ties_with(&one.scope))
            {
                return Err(Unenforceable::Tie(other.name.clone(), one.name.clone()));
            }
        }
        Ok(Self { bindings, ..Self::default() })
    }

    /// This vault, as the one that follows `previous`.
    pub(crate) fn after(self, previous: &Self) -> Self {
        let (current, mut retired, mut bytes) = (self.secrets(), Vec::new(), 0);
        for secret in previous.secrets() {
            if bytes < RETIRED_BYTES && !current.contains(&secret) && !retired.contains(&secret) {
                bytes += secret.expose().len();
                retired.push(secret);
            }
        }
        let mut seen: HashSet<_> = self.hosts().collect();
        let hosts = previous.hosts().chain(&previous.retired_hosts);
        let retired_hosts =
            hosts.filter(|host| seen.insert(host)).take(MAX_RETIRED_HOSTS).cloned().collect();
        drop(seen);
        Self { retired, retired_hosts, ..self }
    }

    /// The ports that must come through the proxy for a secret to be added.
    pub(crate) fn ports(&self) -> PortSet {
        self.bindings.iter().flat_map(|binding| binding.scope.ports().ranges().to_vec()).collect()
    }

    pub(crate) fn binds(&self, host: Option<&Host>, protocol: Protocol, port: u16) -> bool {
        host.is_some_and(|host| {
            self.bindings.iter().any(|binding| binding.scope.covers(host, protocol, port))
        })
    }

    /// Whether `host` may have been sent a secret, on whatever port or path.
    pub(crate) fn trusts(&self, host: Option<&Host>) -> bool {
        let mut patterns = self.hosts().chain(&self.retired_hosts);
        host.is_some_and(|host| patterns.any(|pattern| pattern.matches(host)))
    }

    /// Whether a request that was given `credential` may go on. It need not be the best match still.
    pub(crate) fn binds_credential(
        &self,
        credential: &Arc<Credential>,
        claim: &Claim,
        head: &RequestHead,
    ) -> bool {
        self.in_scope(claim, head).any(|binding| binding.uses(credential))
    }

    /// The bindings for a request, with the best match last. Each is one that the request would get
    /// under every method and path that it names.
    pub(crate) fn select(&self, claim: &Claim, head: &RequestHead) -> Vec<&Binding> {
        let mut chosen = self.select_for(claim, head.line());
        for reading in head.readings().skip(1) {
            let others = self.select_for(claim, reading);
            chosen.retain(|binding| others.iter().any(|other| std::ptr::eq(*binding, *other)));
        }
        chosen
    }

    fn in_scope(&self, claim: &Claim, head: &RequestHead) -> impl Iterator<Item = &Binding> {
        let bindings = self.bindings.iter().map(Arc::as_ref);
        bindings.filter(|binding| head.readings().all(|line| binding.rank(claim, line).is_some()))
    }

    fn select_for(&self, claim: &Claim, line: Request) -> Vec<&Binding> {
        let ranked = (self.bindings.iter())
            .filter_map(|binding| Some((binding.rank(claim, line)?, &**binding)));
        let (mut chosen, mut best) = (Vec::new(), None);
        for (rank, binding) in ranked {
            if binding.additive {
                chosen.push(binding);
            } else if best.is_none_or(|(best, _)| rank > best) {
                best = Some((rank, binding));
            }
        }
        chosen.extend(best.map(|(_, binding)| binding));
        chosen
    }

    /// Masks every secret that the sandbox's requests may have carried.
    pub(crate) fn masks(&self) -> Arc<Replacer> {
        let generation: u64 = self.credentials().map(|credential| credential.version()).sum();
        if let Some((_, masks)) =
            self.masks.load().as_deref().filter(|(built, _)| *built == generation)
        {
            return masks.clone();
        }
        let masks = Arc::new(Replacer::masking(self.secrets().iter().map(Secret::expose)));
        self.masks.store(Some(Arc::new((generation, masks.clone()))));
        masks
    }

    fn credentials(&self) -> impl Iterator<Item = &Arc<Credential>> {
        self.bindings.iter().flat_map(|binding| binding.credentials())
    }

    fn hosts(&self) -> impl Iterator<Item = &HostPattern> {
        self.bindings.iter().flat_map(|binding| binding.scope.hosts())
    }

    fn secrets(&self) -> Vec<Secret> {
        let known = self.credentials().flat_map(|credential| credential.known_values());
        known.chain(self.retired.iter().cloned()).collect()
    }
}
