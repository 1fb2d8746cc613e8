//! An allocator that is ready to be given to a command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use faas_sandbox::allocator::{self, own_prefix};
use faas_types::allocator::Allocator;

pub(super) struct Preload {
    pub(super) allocator: Allocator,
    /// None for glibc's.
    pub(super) library: Option<PathBuf>,
}

fn build_in_checkout() -> Result<()> {
    let root = own_prefix().and_then(|build| Some(build.parent()?.to_owned()));
    let Some(root) = root.filter(|it| it.join("runtime/alloc/build.mk").exists()) else {
        return Ok(());
    };
    eprintln!("manx alloc: building TCMalloc, which takes a minute or two, once");
    let mut make = Command::new("make");
    make.args(["-s", "alloc"]).current_dir(&root).stdin(Stdio::null()).stdout(std::io::stderr());
    let status = make.status().context("cannot run make")?;
    ensure!(status.success(), "`make alloc` failed in {}", root.display());
    Ok(())
}

impl Preload {
    pub(super) fn find(allocator: Allocator) -> Result<Self> {
        if allocator == Allocator::Tcmalloc && allocator::library(allocator).is_err() {
            build_in_checkout()?;
        }
        let library = allocator::library(allocator)?;
        if let Some(path) = &library {
            let is_plain = path.to_str().is_some_and(|it| !it.contains([':', ';', '$']));
            ensure!(
                is_plain,
                "the loader cannot take a library from {}; move it to a plainer path",
                path.display()
            );
        }
        Ok(Self { allocator, library })
    }

    pub(super) fn variables(
        &self,
        present: impl Fn(&str) -> Option<String>,
    ) -> Vec<(String, String)> {
        let library = self.library.as_deref().and_then(|it| it.to_str());
        library.map(|it| allocator::variables(self.allocator, it, present)).unwrap_or_default()
    }

    pub(super) fn command(&self, words: &[OsString]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(self.variables(|name| std::env::var(name).ok()));
        command
    }
}
