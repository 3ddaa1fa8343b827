//! The `lifecycle` of a create request.

use std::collections::HashSet;

use serde::Deserialize;
use utoipa::ToSchema;

use crate::{
    api::error::ApiError,
    model::{
        hook::{Hook, Periodic},
        idle::{IdlePolicy, RenewalPolicy},
    },
};

/// The older spelling of `renewalPolicy.extendSeconds`.
pub(crate) const RENEW_EXTENSION: &str = "access.renew.extend.seconds";
const MAX_PERIODIC: usize = 32;

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schema(as = Lifecycle)]
pub(crate) struct Hooks {
    pub pre_start: Option<Hook>,
    pub periodic: Option<Vec<Periodic>>,
    pub idle_policy: Option<IdlePolicy>,
    pub renewal_policy: Option<RenewalPolicy>,
}

impl Hooks {
    /// `extension` is the value of [`RENEW_EXTENSION`].
    pub(crate) fn checked(mut self, extension: Option<&String>) -> Result<Self, ApiError> {
        let refuse = |field: String| move |cause| ApiError::invalid(format!("{field}: {cause}"));
        let inside = |field: &str| refuse(format!("lifecycle.{field}"));
        self.pre_start.iter().try_for_each(Hook::check).map_err(inside("preStart"))?;
        self.idle_policy.iter().try_for_each(IdlePolicy::check).map_err(inside("idlePolicy"))?;
        let renewal = self.renewal_policy.map(RenewalPolicy::check).transpose();
        renewal.map_err(inside("renewalPolicy.extendSeconds"))?;

        let mut names = HashSet::new();
        for (at, hook) in self.periodic.iter().flatten().enumerate() {
            let checked = match at {
                MAX_PERIODIC.. => Err(format!("a sandbox may have {MAX_PERIODIC}")),
                _ if !names.insert(&hook.name) => Err("an earlier hook has the same name".into()),
                _ => hook.check(),
            };
            checked.map_err(inside(&format!("periodic[{at}]")))?;
        }

        if let Some(text) = extension {
            let policy = RenewalPolicy { extend_seconds: text.trim().parse().unwrap_or_default() };
            let agreed =
                policy.check().and_then(|policy| match self.renewal_policy.replace(policy) {
                    Some(other) if other != policy => Err("lifecycle.renewalPolicy differs".into()),
                    _ => Ok(()),
                });
            agreed.map_err(refuse(format!("extensions.{RENEW_EXTENSION}")))?;
        }
        Ok(self)
    }
}
