//! What can be found wrong with a configuration without starting a server.

use std::path::Path;

use faas_config::Config;
use faas_http::tls::Tls;

fn is_runnable(program: &Path) -> bool {
    let runs = |path: &Path| {
        path.is_file() && nix::unistd::access(path, nix::unistd::AccessFlags::X_OK).is_ok()
    };
    if program.components().count() > 1 {
        return runs(program);
    }
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders).any(|folder| runs(&folder.join(program)))
}

/// Every reason that a server would refuse the configuration, or could not use it.
pub fn problems(config: &Config) -> Vec<String> {
    let mut problems = Vec::from_iter(config.sandbox.check().err());
    problems.extend(Tls::load(&config.server).err().map(|error| error.to_string()));
    problems.extend(config.cluster.for_etcd().check("cluster").err());
    problems.extend(config.rack.iter().filter_map(|rack| rack.check().err()));
    // Devices are left alone, since a running server may have them.
    let settings =
        config.server.flow.iter().map(String::as_str).chain(["backend=auto", "devices=none"]);
    let flow = manx_flow::Flow::open(&Vec::from_iter(settings));
    problems.extend(flow.err().map(|error| format!("`server.flow` is not usable: {error}")));
    let (address, folder) = (config.server.listen, &config.server.data_dir);
    if folder.ancestors().find(|path| path.exists()).is_some_and(|path| !path.is_dir()) {
        problems.push(format!(
            "`server.data_dir` names {}, which cannot be a folder",
            folder.display()
        ));
    }
    let is_exposed = !address.ip().to_canonical().is_loopback();
    if is_exposed && !config.sandbox.enabled && !config.sandbox.allow_unsandboxed {
        problems
            .push(format!("serving {address} with no sandbox needs `sandbox.allow_unsandboxed`"));
    }
    let programs = [
        ("functions.python", Some(&config.functions.python)),
        ("functions.node", Some(&config.functions.node)),
        ("warming.python", config.warming.python.as_ref()),
        ("storage.redis_server", config.storage.redis_server.as_ref()),
    ];
    for (key, program) in programs.into_iter().filter(|(key, _)| config.sets(key)) {
        problems.extend(program.filter(|program| !is_runnable(program)).map(|program| {
            format!("`{key}` names {}, which is not a program here", program.display())
        }));
    }
    problems
}
