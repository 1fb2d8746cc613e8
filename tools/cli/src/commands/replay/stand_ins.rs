//! Actions that stand in for a trace's functions, in a package that goes when they do.

use anyhow::{Context, Result, ensure};
use faas_types::action::MIN_MEMORY_MIB;
use manx_model::arrivals::Trace;
use serde_json::json;
use ureq::http::Method;

use crate::client::Client;
use crate::commands::progress;
use crate::interruption;

const OWN: &str = "/api/v1/namespaces/_";
pub(super) const MAX_SECONDS: f64 = 50.0;
const MAX_FUNCTIONS: usize = 5000;

pub(super) struct StandIns<'a> {
    client: &'a Client,
    package: String,
    /// One for each of the trace's functions.
    pub(super) paths: Vec<String>,
}

fn code(mib: u32) -> String {
    format!(
        "import time\nheld = b'x' * ({mib} << 20)\n\
         def main(args):\n    time.sleep(args['seconds'])\n    return {{}}\n"
    )
}

impl<'a> StandIns<'a> {
    pub(super) fn deploy(client: &'a Client, trace: &Trace, memory_scale: f64) -> Result<Self> {
        let count = trace.functions.len();
        ensure!(
            count <= MAX_FUNCTIONS,
            "the trace has {count} functions; pick up to {MAX_FUNCTIONS} with --functions"
        );
        let package = format!("replay-{}", jiff::Timestamp::now().as_microsecond());
        let made = client.send(Method::PUT, &format!("{OWN}/packages/{package}"), "{}")?;
        made.checked().context("cannot make a package for the stand-ins")?;
        let mut stand_ins = Self { client, package, paths: Vec::new() };
        let bar = progress(count as u64, "stand-ins");
        for (index, function) in bar.wrap_iter(trace.functions.iter().enumerate()) {
            ensure!(interruption::status().is_none(), "it was interrupted");
            #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
            let mib = (function.mib.unwrap_or(0.0) * memory_scale) as u32;
            let action = json!({
                "exec": {"kind": "python:3", "code": code(mib)},
                "limits": {"memory": mib.saturating_add(MIN_MEMORY_MIB)},
            });
            let path = format!("{OWN}/actions/{}/f{index}", stand_ins.package);
            let deployed = client.send(Method::PUT, &path, &action.to_string())?.checked();
            deployed.with_context(|| format!("cannot deploy a stand-in of {mib} MiB"))?;
            stand_ins.paths.push(path);
        }
        bar.finish_and_clear();
        Ok(stand_ins)
    }
}

impl Drop for StandIns<'_> {
    fn drop(&mut self) {
        let path = format!("{OWN}/packages/{}?force=true", self.package);
        if let Err(error) = self.client.send(Method::DELETE, &path, "").and_then(|it| it.checked())
        {
            eprintln!("manx: the package {} is left on the server: {error}", self.package);
        }
    }
}
