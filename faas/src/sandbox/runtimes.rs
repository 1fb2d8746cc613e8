//! Writes out the embedded Python runtime, and says how to start it.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::{env, fs};

use super::LaunchError;
use super::protocol::CommandLine;

const LIBRARY_NAME: &str = "libmanx_handler.so";
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libmanx_handler.so"));
const PACKAGE: &str = "manx_handler";

macro_rules! modules {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../python/manx_handler/", $name)))),*]
    };
}

const MODULES: &[(&str, &str)] = modules![
    "__init__.py",
    "__main__.py",
    "codec.py",
    "control.py",
    "family.py",
    "forksafety.py",
    "loader.py",
    "native.py",
    "serving.py",
    "streams.py"
];

/// The rest of the server's environment may hold secrets, so functions do not get it.
const INHERITED: [&str; 13] = [
    "PATH",
    "HOME",
    "TMPDIR",
    "TZ",
    "LD_LIBRARY_PATH",
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONUSERBASE",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
];

/// A call has one core, and a pool's threads do not survive a fork.
const THREAD_COUNTS: [&str; 5] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
];

/// Prints the interpreter's real path, so that wrappers such as pyenv's are run only once.
const PROBE: &str = "import sys
if sys.version_info < (3, 8) or sys.implementation.name != 'cpython':
    sys.exit('it is ' + sys.version.split()[0] + ', which is too old or is not CPython')
import _ctypes
print(sys.executable)";

pub(super) async fn install(
    python: &Path,
    extra_env: &BTreeMap<String, String>,
    folder: &Path,
) -> Result<CommandLine, LaunchError> {
    let executable = probe(python)
        .await
        .map_err(|problem| LaunchError::Interpreter { path: python.to_owned(), problem })?;
    fs::create_dir_all(folder.join(PACKAGE))?;
    fs::write(folder.join(LIBRARY_NAME), LIBRARY)?;
    for (name, source) in MODULES {
        fs::write(folder.join(PACKAGE).join(name), source)?;
    }
    let inherited =
        INHERITED.into_iter().filter_map(|name| Some((name.into(), env::var(name).ok()?)));
    let mut env: BTreeMap<String, String> = inherited.collect();
    env.extend(THREAD_COUNTS.map(|name| (name.into(), "1".into())));
    env.insert("LANG".into(), "C.UTF-8".into());
    env.extend(extra_env.clone());
    // The path is relative because LD_PRELOAD cannot hold spaces or colons.
    let others = env.get("LD_PRELOAD").map_or("", String::as_str);
    env.insert("LD_PRELOAD".into(), format!("./{LIBRARY_NAME} {others}"));
    Ok(CommandLine {
        argv: vec![executable, "-m".into(), PACKAGE.into()],
        env,
        folder: folder.to_owned(),
    })
}

async fn probe(python: &Path) -> Result<String, String> {
    let mut command = tokio::process::Command::new(python);
    let output = command.args(["-c", PROBE]).stdin(Stdio::null()).output().await;
    let output = output.map_err(|error| error.to_string())?;
    let last_line = |text: &[u8]| String::from_utf8_lossy(text).lines().last().map(str::to_owned);
    match last_line(&output.stdout) {
        Some(path) if output.status.success() && path.starts_with('/') => Ok(path),
        _ => {
            Err(last_line(&output.stderr)
                .unwrap_or_else(|| "it is not a Python interpreter".into()))
        }
    }
}
