//! Finds which parts of the sandbox this machine allows, by trying them when the node starts.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use faas_config::Config;
use faas_types::action::Limits;

use super::cell::{Cell, ScratchFolder, Spec};
use super::empty_cell::EmptyCell;
use super::error::LaunchError;
use super::protection::Protection;
use super::protocol::{Order, Report, User};
use super::root::Root;
use super::setup::SandboxSetup;

/// Tries the whole sandbox, and gives up each part that the machine refuses.
pub(super) async fn probe(
    config: &Config,
    scratch: &Path,
) -> Result<(Arc<SandboxSetup>, Root), LaunchError> {
    let mut setup = Arc::new(SandboxSetup::new(config, scratch).await?);
    let root = loop {
        match Root::start(&setup).await {
            Ok(root) => break root,
            Err(LaunchError::Refused(_)) if !setup.needs_user_namespace => {
                let setup = setup_mut(&mut setup);
                setup.needs_user_namespace = true;
                setup.protection.users = Err("this root may not make namespaces".into());
            }
            Err(LaunchError::Refused(reason)) => {
                setup_mut(&mut setup).protection.lose_namespaces(reason)
            }
            Err(error) => return Err(error),
        }
    };
    if setup.protection.is_enabled && setup.protection.namespaces.is_err() {
        if let Report::Probed { landlock_version } = root.process.ask(Order::Probe, &[]).await? {
            setup_mut(&mut setup).protection.landlock_version = landlock_version;
        }
    }
    if try_cell(&setup, &root).await.is_err() {
        find_what_works(&mut setup, &root).await?;
    }
    // Every password that a configuration can hold is in a URL.
    let has_url = |file: &&PathBuf| fs::read_to_string(file).is_ok_and(|it| it.contains("://"));
    let keys = config.server.tls_key.iter().chain(&config.cluster.tls_key);
    let keys = keys.chain(config.rack.iter().flat_map(|rack| &rack.tls_key));
    keys.chain(config.paths.iter().filter(has_url)).try_for_each(|it| setup.check_hidden(it))?;
    Ok((setup, root))
}

fn setup_mut(setup: &mut Arc<SandboxSetup>) -> &mut SandboxSetup {
    Arc::get_mut(setup).expect("a trial's cell is gone when the trial ends")
}

/// Starts from none of the parts in doubt, and adds each that works.
async fn find_what_works(setup: &mut Arc<SandboxSetup>, root: &Root) -> Result<(), LaunchError> {
    type Part = fn(&mut Protection) -> &mut Result<(), String>;
    let parts: [Part; 5] = [
        |all| &mut all.cgroups,
        |all| &mut all.seccomp,
        |all| &mut all.users,
        |all| &mut all.overlays,
        |all| &mut all.views,
    ];
    let protection = &mut setup_mut(setup).protection;
    let assumptions = parts.map(|part| std::mem::replace(part(protection), Err(String::new())));
    try_cell(setup, root).await?;
    for (part, assumption) in parts.into_iter().zip(assumptions) {
        *part(&mut setup_mut(setup).protection) = assumption;
        if let Err(error) = try_cell(setup, root).await {
            *part(&mut setup_mut(setup).protection) = Err(error.to_string());
        }
    }
    Ok(())
}

async fn try_cell(setup: &Arc<SandboxSetup>, root: &Root) -> Result<(), LaunchError> {
    let code = ScratchFolder::create(setup, User { user: None, group: None }, |folder| {
        Ok(fs::write(folder.join("file"), "")?)
    })?;
    let empty = EmptyCell::prepare(setup, &root.process).await?;
    let memory_bytes = Limits::default().memory_bytes();
    let spec = Spec { user: setup.user_of(""), memory_bytes, is_fresh: true };
    let cell = Cell::create(setup, empty, None, code.into(), spec).await?;
    let (process, _output) = cell.spawn(setup.protection.has_views()).await?;
    if setup.protection.has_views() {
        cell.order_view().await?.give_to(&process).await?;
    }
    Ok(())
}
