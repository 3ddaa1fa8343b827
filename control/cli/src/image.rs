//! `sandgate image`: the local runtime's store of images.

use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Command {}

pub(crate) async fn execute(command: Command) -> anyhow::Result<()> {
    match command {}
}
