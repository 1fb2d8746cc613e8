//! A trial's function server, and its callers.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Error, Result};
use faas_config::data_dir::URL_FILE;
use manx_host::thread;
use serde_json::json;
use ureq::http::Method;

use super::loads::{Sample, Task};
use crate::client::Target;
use crate::commands::subject::Tool;

const FUNCTIONS: usize = 4;
const GAP: Duration = Duration::from_millis(20);
const START_PATIENCE: Duration = Duration::from_secs(300);
/// The server runs a function's first eight calls at the top frequency, to learn its time.
const FIRST_CALLS: usize = 10;
const CODE: &str = "\
import random
TABLE = [random.random() for _ in range(8000)]
def main(args):
    return {'sum': sum(value * value for _ in range(4) for value in TABLE)}
";

pub(super) fn measure(task: &Task, python: &Path) -> Result<Sample> {
    let (data, config) = (task.folder.join("data"), task.folder.join("server.toml"));
    fs::write(&config, format!("dispatch.cores = {}", task.cores.len()))?;
    let mut server = Tool::of_our_own("the server", |command| {
        command.args(["serve", "--listen", "127.0.0.1:0", "--python"]).arg(python);
        command.arg("--data-dir").arg(&data).arg("--config").arg(&config);
        // It must not join the operator's cluster, or use their Redis.
        command.env_remove("MANX_ETCD").env_remove("MANX_REDIS");
        command.env("MANX_AGENT_SOCKET", task.agent_socket());
        let cores = task.cores;
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || thread::set_affinity(0, cores)) };
    })?;
    server.wait_for(START_PATIENCE, || data.join(URL_FILE).exists()).map_err(Error::msg)?;
    let client = Target::in_folder(data).connect()?;
    let path = |number| format!("/api/v1/namespaces/_/actions/f{number}");
    let call = |number| {
        let path = format!("{}?blocking=true&result=true", path(number));
        client.send(Method::POST, &path, "{}")?.checked().map(drop)
    };
    for number in 0..FUNCTIONS {
        let action = json!({
            "exec": {"kind": "python:3", "code": format!("{CODE}NUMBER = {number}\n")},
            "annotations": [
                {"key": "slo-ms", "value": 50},
                {"key": "cache-tile", "value": {"l2": 4, "l3": 4}},
            ],
        });
        client.send(Method::PUT, &path(number), &action.to_string())?.checked()?;
        (0..FIRST_CALLS).try_for_each(|_| call(number))?;
    }
    task.drive(FUNCTIONS, Some(GAP), |number| Ok(move |_| call(number)))
}
