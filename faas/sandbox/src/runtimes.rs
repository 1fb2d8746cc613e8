//! Writes out the embedded handler code, finds the interpreters, and says how to start them.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs, io};

use faas_types::allocator::Allocator;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::process::Command;

use super::allocator;
use super::error::LaunchError;
use super::protocol::CommandLine;

const LIBRARY_NAME: &str = "libmanx_handler.so";
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libmanx_handler.so"));
pub(super) const SDK_FOLDER: &str = "sdk";

macro_rules! embed {
    ($from:literal => $to:expr; $($name:literal),*) => {
        ($to, &[$(($name, include_str!(concat!("../../", $from, "/", $name)))),*])
    };
}

/// Each folder, with the names and texts of its files.
const SOURCES: [(&str, &[(&str, &str)]); 3] = [
    embed!("languages/python/manx_handler" => "manx_handler";
        "__init__.py", "__main__.py", "cell.py", "children.py", "codec.py", "confinement.py", "control.py",
        "enclosure.py", "forksafety.py", "generators.py", "landlock.py",
        "library.py", "linux.py", "loader.py", "lookups.py", "native.py", "preloading.py",
        "event_loop.py", "replies.py", "serving.py", "streams.py"),
    embed!("python/manx" => "sdk/manx"; "__init__.py", "_link.py", "_scope.py", "_transactions.py", "workflow.py"),
    embed!("languages/node" => ""; "codec.js", "concurrent.js", "handler.js", "loader.js", "openwhisk.js"),
];

/// The Python package `manx`: each file's name and text.
pub const SDK_FILES: &[(&str, &str)] = SOURCES[1].1;

/// Each names files, or lists of them, that functions must be able to read.
const INHERITED_PATHS: [&str; 9] = [
    "LD_LIBRARY_PATH",
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONUSERBASE",
    "NODE_PATH",
    "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
];
/// The rest of the server's environment may hold secrets, so functions do not get it.
const INHERITED: [&str; 6] =
    ["PATH", "HOME", "TMPDIR", "TZ", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"];

/// A call has one core, and a pool's threads do not survive a fork.
const THREAD_COUNTS: [&str; 5] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
];

/// Prints the interpreter's real path, so that wrappers such as pyenv's are run only once.
const FIND_PYTHON: &str = "import sys
if sys.version_info < (3, 8) or sys.implementation.name != 'cpython':
    sys.exit('it is ' + sys.version.split()[0] + ', which is too old or is not CPython')
import _ctypes, json
print(json.dumps(sys.executable))";

/// Runs as handlers will. It also compiles the SDK, whose folder they cannot write to.
const DESCRIBE_PYTHON: &str = "import json, os, sys
search_path = sys.path[1:]
sys.path.insert(0, 'sdk')
import manx
print(json.dumps({
    'executable': sys.executable,
    'homes': [sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix],
    'search_path': search_path,
    'standard_library': os.path.dirname(os.__file__),
}))";

const FIND_NODE: &str = "if (parseInt(process.versions.node) < 18) {
    console.error(`it is ${process.version}, which is too old`);
    process.exit(1);
}
console.log(JSON.stringify(process.execPath))";

#[derive(Debug, Deserialize)]
struct Python {
    executable: PathBuf,
    homes: Vec<PathBuf>,
    search_path: Vec<PathBuf>,
    standard_library: PathBuf,
}

#[derive(Debug)]
pub(super) struct Runtimes {
    /// Where the handler code is, on the host.
    pub(super) folder: PathBuf,
    env: BTreeMap<String, String>,
    python: Python,
    /// The path of Node.js, or why there is none.
    node: Result<PathBuf, String>,
}

impl Runtimes {
    pub(super) async fn install(
        settings: &faas_config::Functions,
        folder: &Path,
    ) -> Result<Self, LaunchError> {
        write_files(folder)?;
        let env = environment(&settings.env);
        let python = async {
            let executable: PathBuf =
                ask("Python", Command::new(&settings.python).args(["-c", FIND_PYTHON])).await?;
            let mut command = Command::new(executable);
            command.args(["-c", DESCRIBE_PYTHON]).env_clear().envs(&env).current_dir(folder);
            ask("Python", &mut command).await
        };
        let mut find_node = Command::new(&settings.node);
        let (python, node) =
            tokio::join!(python, ask("Node.js", find_node.args(["-e", FIND_NODE])));
        let path = settings.python.clone();
        let python = python.map_err(|problem| LaunchError::Interpreter { path, problem })?;
        let node = node.map_err(|problem| format!("{}: {problem}", settings.node.display()));
        open_to_all(folder)?;
        Ok(Self { folder: folder.to_owned(), env, python, node })
    }

    /// `folder` is where the new process finds the handler code.
    pub(super) fn python(&self, folder: &Path) -> CommandLine {
        self.command(&self.python.executable, &["-m", "manx_handler"], folder)
    }

    pub(super) fn node(&self, folder: &Path, memory_mib: u32) -> Result<CommandLine, LaunchError> {
        let node = self.node.as_ref().map_err(|problem| LaunchError::NoNode(problem.clone()))?;
        // The collector sizes itself for the whole machine unless it is told the limit.
        let heap = format!("--max-old-space-size={memory_mib}");
        let young = format!("--max-semi-space-size={}", (memory_mib / 32).clamp(1, 16));
        let mut command = self.command(node, &[&heap, &young, "handler.js"], folder);
        // V8's own threads would take cores that the dispatcher has given to other calls.
        command.argv.insert(1, "--v8-pool-size=1".into());
        Ok(command)
    }

    fn command(&self, program: &Path, arguments: &[&str], folder: &Path) -> CommandLine {
        let mut env = self.env.clone();
        // The path is relative because LD_PRELOAD cannot hold spaces or colons.
        let others = env.get("LD_PRELOAD").map_or("", String::as_str);
        env.insert("LD_PRELOAD".into(), format!("./{LIBRARY_NAME} {others}"));
        let argv = [program.as_os_str()].into_iter().chain(arguments.iter().map(AsRef::as_ref));
        CommandLine { argv: argv.map(Into::into).collect(), env, folder: folder.to_owned() }
    }

    /// The library is copied beside the handler code, where every action can read it.
    pub(super) fn preload(
        &self,
        allocator: Allocator,
        command: &mut CommandLine,
    ) -> Result<(), LaunchError> {
        let name = format!("./lib{allocator}.so");
        if !self.folder.join(&name).exists() {
            let Some(library) = allocator::library(allocator)? else { return Ok(()) };
            let copy = tempfile::NamedTempFile::new_in(&self.folder)?.into_temp_path();
            fs::copy(library, &copy)?;
            fs::set_permissions(&copy, fs::Permissions::from_mode(0o755))?;
            copy.persist(self.folder.join(&name)).map_err(io::Error::from)?;
        }
        let variables =
            allocator::variables(allocator, &name, |name| command.env.get(name).cloned());
        command.env.extend(variables);
        Ok(())
    }

    /// Everything that the interpreters read.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        let node = self.node.iter();
        let node_libraries =
            node.clone().filter_map(|node| Some(node.parent()?.parent()?.join("lib")));
        // An interpreter may be installed straight into a home folder, beside what is private.
        let homes = self.python.homes.iter();
        let parts =
            homes.flat_map(|home| INSTALLED.map(|part| home.join(part))).chain(node_libraries);
        let variables =
            INHERITED_PATHS.iter().chain(&["LD_PRELOAD"]).filter(|name| **name != "PYTHONUSERBASE");
        let listed = variables.filter_map(|name| self.env.get(*name)).flat_map(env::split_paths);
        let named =
            [&self.python.executable].into_iter().chain(node).chain(&self.python.search_path);
        named.cloned().chain(parts).chain(listed).filter(|path| path.is_absolute()).collect()
    }

    /// Where the interpreter's packages are installed, as opposed to its standard library.
    pub(super) fn package_folders(&self) -> Vec<PathBuf> {
        let is_standard = |folder: &Path| {
            *folder == self.python.standard_library || folder.ends_with("lib-dynload")
        };
        self.python.search_path.iter().filter(|folder| !is_standard(folder)).cloned().collect()
    }
}

/// The parts of an installation's prefix that programs use.
const INSTALLED: [&str; 9] =
    ["bin", "etc", "include", "lib", "lib64", "libexec", "pyvenv.cfg", "share", "ssl"];

fn environment(configured: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let names = INHERITED.into_iter().chain(INHERITED_PATHS);
    let mut env: BTreeMap<String, String> =
        names.filter_map(|name| Some((name.into(), env::var(name).ok()?))).collect();
    env.extend(THREAD_COUNTS.map(|name| (name.into(), "1".into())));
    env.insert("LANG".into(), "C.UTF-8".into());
    env.extend(configured.clone());
    env
}

fn write_files(root: &Path) -> io::Result<()> {
    for (folder, files) in SOURCES {
        fs::create_dir_all(root.join(folder))?;
        files.iter().try_for_each(|(name, text)| fs::write(root.join(folder).join(name), text))?;
    }
    fs::write(root.join(LIBRARY_NAME), LIBRARY)
}

/// Whatever the server's umask is, every action's user must be able to read these.
fn open_to_all(folder: &Path) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(folder) {
        fs::set_permissions(entry?.path(), fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Reads the last line that a program prints.
async fn ask<T: DeserializeOwned>(language: &str, command: &mut Command) -> Result<T, String> {
    let output = command.stdin(Stdio::null()).output().await.map_err(|error| error.to_string())?;
    let last_line = |text: &[u8]| String::from_utf8_lossy(text).lines().last().map(str::to_owned);
    let answer = last_line(&output.stdout).filter(|_| output.status.success());
    answer.and_then(|line| serde_json::from_str(&line).ok()).ok_or_else(|| {
        last_line(&output.stderr).unwrap_or_else(|| format!("it is not a {language} interpreter"))
    })
}
