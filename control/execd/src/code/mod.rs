//! The `/code` routes: code that runs in the kernels of the sandbox's own Jupyter server.
//!
//! A context is one kernel. Code that names only a language goes to that language's default
//! context, which is made when it is first needed.

mod cell;
mod jupyter;
mod kernel;
mod kernelspecs;
mod message;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::middleware::from_fn;
use axum::response::Response;
use axum::routing::{get, post};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::jupyter::Jupyter;
use self::kernel::Kernel;
use crate::api::{self, ApiError, Json, Path, Query};
use crate::command::{Commands, InterruptQuery};
use crate::launcher::Launcher;

const DEFAULT_LANGUAGE: &str = "python";

pub(crate) fn router(launcher: Launcher, commands: Commands) -> Router {
    let interpreter = Interpreter {
        launcher,
        commands,
        contexts: Mutex::default(),
        choosing: Default::default(),
    };
    Router::new()
        .route("/code", post(run).delete(interrupt))
        .route("/code/context", post(create))
        .route("/code/contexts", get(list).delete(delete_all))
        .route("/code/contexts/{id}", get(describe).delete(delete))
        .route_layer(from_fn(api::run_to_end))
        .with_state(Arc::new(interpreter))
}

struct Interpreter {
    launcher: Launcher,
    commands: Commands,
    /// Oldest first.
    contexts: Mutex<Vec<Arc<Context>>>,
    /// Held while a default context is made, so that a language gets only one.
    choosing: tokio::sync::Mutex<()>,
}

#[derive(Serialize)]
struct Context {
    id: String,
    language: String,
    #[serde(skip)]
    is_default: bool,
    #[serde(skip)]
    kernel: Kernel,
}

impl Interpreter {
    async fn create(&self, language: &str, is_default: bool) -> Result<Arc<Context>, ApiError> {
        let kernel = Kernel::start(Jupyter::named_by(&self.launcher)?, language).await?;
        let id = kernel.id().to_owned();
        let language = language.to_owned();
        let context = Arc::new(Context { id, language, is_default, kernel });
        self.contexts.lock().push(Arc::clone(&context));
        Ok(context)
    }

    async fn default_for(&self, language: &str) -> Result<Arc<Context>, ApiError> {
        let find = || self.speaking(Some(language)).into_iter().find(|context| context.is_default);
        if let Some(context) = find() {
            return Ok(context);
        }
        let _choosing = self.choosing.lock().await;
        match find() {
            Some(context) => Ok(context),
            None => self.create(language, true).await,
        }
    }

    fn get(&self, id: &str) -> Result<Arc<Context>, ApiError> {
        let context = self.contexts.lock().iter().find(|context| context.id == id).cloned();
        context.ok_or_else(|| ApiError::not_found(format!("no context has the id {id:?}")))
    }

    /// `None` stands for every language.
    fn speaking(&self, language: Option<&str>) -> Vec<Arc<Context>> {
        let mut contexts = self.contexts.lock().clone();
        contexts.retain(|context| {
            language.is_none_or(|name| context.language.eq_ignore_ascii_case(name))
        });
        contexts
    }

    async fn delete(&self, context: &Context) -> Result<(), ApiError> {
        self.contexts.lock().retain(|other| other.id != context.id);
        context.kernel.shut_down().await
    }
}

type Shared = State<Arc<Interpreter>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selection {
    language: Option<String>,
}

impl Selection {
    fn language(&self) -> Option<&str> {
        self.language.as_deref().filter(|language| !language.is_empty())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RunRequest {
    code: String,
    context: Option<Target>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Target {
    id: Option<String>,
    language: Option<String>,
}

async fn run(
    State(interpreter): Shared,
    Json(request): Json<RunRequest>,
) -> Result<Response, ApiError> {
    let Target { id, language } = request.context.unwrap_or_default();
    let context = match (id.unwrap_or_default().as_str(), language.unwrap_or_default().as_str()) {
        // The protocol's stateless form.
        ("", "" | "command") => return interpreter.commands.run_script(request.code),
        ("", language) => interpreter.default_for(language).await?,
        (id, _) => interpreter.get(id)?,
    };
    Ok(context.kernel.run(request.code))
}

async fn interrupt(
    State(interpreter): Shared,
    Query(InterruptQuery { id }): Query<InterruptQuery>,
) -> Result<(), ApiError> {
    match interpreter.get(&id) {
        Ok(context) => {
            context.kernel.interrupt();
            Ok(())
        }
        Err(unknown) => interpreter.commands.interrupt(&id).await.map_err(|_| unknown),
    }
}

async fn create(
    State(interpreter): Shared,
    Json(selection): Json<Selection>,
) -> Result<axum::Json<Arc<Context>>, ApiError> {
    interpreter
        .create(selection.language().unwrap_or(DEFAULT_LANGUAGE), false)
        .await
        .map(axum::Json)
}

async fn describe(
    State(interpreter): Shared,
    Path(id): Path<String>,
) -> Result<axum::Json<Arc<Context>>, ApiError> {
    interpreter.get(&id).map(axum::Json)
}

async fn list(
    State(interpreter): Shared,
    Query(selection): Query<Selection>,
) -> axum::Json<Vec<Arc<Context>>> {
    axum::Json(interpreter.speaking(selection.language()))
}

async fn delete(State(interpreter): Shared, Path(id): Path<String>) -> Result<(), ApiError> {
    interpreter.delete(&*interpreter.get(&id)?).await
}

async fn delete_all(
    State(interpreter): Shared,
    Query(selection): Query<Selection>,
) -> Result<(), ApiError> {
    let language = selection.language().ok_or_else(|| ApiError::invalid("language is missing"))?;
    for context in interpreter.speaking(Some(language)) {
        interpreter.delete(&context).await?;
    }
    Ok(())
}
