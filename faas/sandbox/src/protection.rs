//! Which parts of the sandbox this machine allows, and what to say of the rest.

/// Each is `Err` with the reason that it is missing.
#[derive(Clone, Debug)]
pub struct Protection {
    /// User, mount, pid, IPC and UTS namespaces.
    pub(super) namespaces: Result<(), String>,
    /// A user id for each action.
    pub(super) users: Result<(), String>,
    pub(super) cgroups: Result<(), String>,
    pub(super) seccomp: Result<(), String>,
    /// An action's changes to its folder stay in memory.
    pub(super) overlays: Result<(), String>,
    /// Overlays on those, for each handler that is forked from an import.
    pub(super) views: Result<(), String>,
    /// Zero if it is missing or not needed.
    pub(super) landlock_version: u32,
    pub(super) is_enabled: bool,
}

const FIRST_LANDLOCK_WITH_SIGNALS: u32 = 6;

impl Protection {
    pub(super) fn assumed(is_enabled: bool) -> Self {
        let part = || if is_enabled { Ok(()) } else { Err("`sandbox.enabled` is false".into()) };
        Self {
            namespaces: part(),
            users: part(),
            cgroups: part(),
            seccomp: part(),
            overlays: part(),
            views: part(),
            landlock_version: 0,
            is_enabled,
        }
    }

    pub(super) fn lose_namespaces(&mut self, reason: String) {
        self.namespaces = Err(reason);
        for part in [&mut self.users, &mut self.overlays, &mut self.views] {
            *part = Err("it needs namespaces".into());
        }
    }

    /// Whether a function can write only to its own folders and to `sandbox.writable`.
    pub fn confines_files(&self) -> bool {
        self.namespaces.is_ok() || self.landlock_version > 0
    }

    /// Whether the server may inspect a `fresh` action's handlers. Those that are forked are not
    /// dumpable, which keeps them from each other, and from everyone else but root.
    pub fn shows_fresh_handlers(&self) -> bool {
        !self.has_views() || nix::unistd::geteuid().is_root()
    }

    pub(super) fn has_views(&self) -> bool {
        self.views.is_ok() && self.overlays.is_ok()
    }

    /// Each part by name, and whether it is in force.
    pub fn parts(&self) -> [(&'static str, bool); 7] {
        [
            ("namespaces", self.namespaces.is_ok()),
            ("users", self.users.is_ok()),
            ("cgroups", self.cgroups.is_ok()),
            ("seccomp", self.seccomp.is_ok()),
            ("overlays", self.overlays.is_ok()),
            ("views", self.views.is_ok()),
            ("landlock", self.landlock_version > 0),
        ]
    }

    /// Why functions could reach the node's secrets or its processes, if they could.
    pub fn breach(&self) -> Option<String> {
        let as_root = self.users.as_ref().err().filter(|_| nix::unistd::geteuid().is_root());
        let missing = [
            ("namespaces", self.namespaces.as_ref().err()),
            ("seccomp", self.seccomp.as_ref().err()),
            ("user but root", as_root),
        ];
        missing
            .into_iter()
            .find_map(|(part, reason)| Some(format!("they have no {part} ({})", reason?)))
    }

    /// One sentence for each gap: what is missing, why, and what follows.
    pub fn warnings(&self) -> Vec<String> {
        if !self.is_enabled {
            return vec!["the sandbox is off, so functions can do whatever this user can".into()];
        }
        let without_namespaces = match self.landlock_version {
            0 => {
                "Landlock is missing too, so functions can read the data folder and every key, and signal any process of this user"
            }
            FIRST_LANDLOCK_WITH_SIGNALS.. => {
                "Landlock keeps functions from other files and processes, but they see the process list, have $TMPDIR in place of /tmp, and are imported anew for each handler"
            }
            _ => {
                "Landlock keeps functions from other files, but they can signal any process of this user, have $TMPDIR in place of /tmp, and are imported anew for each handler"
            }
        };
        let mut gaps = vec![
            ("namespaces", &self.namespaces, without_namespaces),
            (
                "cgroups",
                &self.cgroups,
                "memory limits are only polled; run as root, or as a service with Delegate=yes",
            ),
            ("seccomp", &self.seccomp, "functions can make any system call"),
        ];
        if self.namespaces.is_ok() {
            gaps.push(("user for each action", &self.users, "functions run as this user, and can read what it can among the files that they are shown"));
            gaps.push(match self.overlays {
                Ok(()) => ("nested overlays", &self.views, "each handler imports its action anew"),
                Err(_) => ("overlays", &self.overlays, "what functions write to their folders fills the data folder's disk, and each handler imports its action anew"),
            });
        }
        let describe = |(part, state, effect): (&str, &Result<(), String>, &str)| {
            Some(format!("the sandbox has no {part} ({}): {effect}", state.as_ref().err()?))
        };
        gaps.into_iter().filter_map(describe).collect()
    }
}
