//! `rnic man` and `rnic completions`, both generated from the clap definition.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Command;

#[derive(clap::Args)]
pub struct ManArgs {
    /// Output directory for rnic.1 and the page of each subcommand
    output_directory: PathBuf,
}

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to generate a script for
    shell: Shell,
}

pub fn write_man_pages(ManArgs { output_directory }: ManArgs) -> Result<ExitCode> {
    let result = std::fs::create_dir_all(&output_directory)
        .and_then(|()| clap_mangen::generate_to(Command::command(), &output_directory));
    result.with_context(|| {
        format!(
            "cannot write manual pages to {}",
            output_directory.display()
        )
    })?;
    Ok(ExitCode::SUCCESS)
}

pub fn print_completions(args: CompletionsArgs) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "rnic", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
