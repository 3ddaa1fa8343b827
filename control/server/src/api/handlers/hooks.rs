//! The `lifecycle` of a create request.

use std::{collections::HashSet, fmt::Display};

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
        if let Some(hook) = &self.pre_start {
            hook.check().map_err(|cause| invalid("lifecycle.preStart", cause))?;
        }
        if let Some(policy) = &self.idle_policy {
            policy.check().map_err(|cause| invalid("lifecycle.idlePolicy", cause))?;
        }
        if let Some(policy) = self.renewal_policy {
            let field = "lifecycle.renewalPolicy.extendSeconds";
            policy.check().map_err(|cause| invalid(field, cause))?;
        }

        let mut names = HashSet::new();
        for (at, hook) in self.periodic.iter().flatten().enumerate() {
            let field = format!("lifecycle.periodic[{at}]");
            if at >= MAX_PERIODIC {
                return Err(invalid(&field, format!("a sandbox may have {MAX_PERIODIC}")));
            }
            if !names.insert(&hook.name) {
                return Err(invalid(&field, "an earlier hook has the same name"));
            }
            hook.check().map_err(|cause| invalid(&field, cause))?;
        }

        if let Some(text) = extension {
            let field = format!("extensions.{RENEW_EXTENSION}");
            let policy = RenewalPolicy { extend_seconds: text.trim().parse().unwrap_or_default() };
            policy.check().map_err(|cause| invalid(&field, cause))?;
            if self.renewal_policy.replace(policy).is_some_and(|other| other != policy) {
                return Err(invalid(&field, "lifecycle.renewalPolicy differs"));
            }
        }
        Ok(self)
    }
}

fn invalid(field: &str, cause: impl Display) -> ApiError {
    ApiError::invalid(format!("{field}: {cause}"))
}
