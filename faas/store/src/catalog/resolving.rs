//! Follows a name through bindings and packages to an action, as far as a namespace may.

use std::collections::HashMap;
use std::sync::Arc;

use faas_types::action::Revision;
use faas_types::deployed::{Deployed, Route};
use faas_types::name::FullName;
use faas_types::package::Package;
use faas_types::pairs::Pairs;
use faas_types::resolver::{Resolver, Unresolved};
use parking_lot::Mutex;

use super::Catalog;
use super::contents::{Contents, Stored};

/// Past this, views that nothing is using are dropped.
const MAX_VIEWS: usize = 4096;

/// A package or a binding that a namespace may use.
#[derive(Debug)]
pub struct Opened {
    pub named: Arc<Stored<Package>>,
    /// The package that holds the actions. Without a binding, it is the same as `named`.
    pub provider: Arc<Stored<Package>>,
}

impl Opened {
    pub fn parameters(&self) -> Pairs {
        self.provider.parameters.clone().merged(self.named.parameters.clone())
    }
}

#[derive(Debug)]
struct View {
    deployed: Arc<Deployed>,
    /// The revisions of the package that was named and of the provider.
    packages: [Revision; 2],
}

#[derive(Debug, Default)]
struct Table {
    by_action: HashMap<Revision, Vec<View>>,
    /// Views added since unused ones were last dropped.
    added: usize,
}

/// Actions in packages, with their inherited parameters, for each way that they have been reached.
#[derive(Debug, Default)]
pub(super) struct Views(Mutex<Table>);

impl Table {
    fn drop_where(&mut self, is_outdated: impl Fn(&View) -> bool) {
        self.by_action.retain(|_, views| {
            views.retain(|view| {
                let is_dropped = is_outdated(view);
                is_dropped.then(|| view.deployed.source.supersede());
                !is_dropped
            });
            !views.is_empty()
        });
    }
}

impl Views {
    pub(super) fn drop_action(&mut self, action: Revision) {
        let views = self.0.get_mut().by_action.remove(&action).unwrap_or_default();
        views.iter().for_each(|view| view.deployed.source.supersede());
    }

    pub(super) fn drop_package(&mut self, package: Revision) {
        self.0.get_mut().drop_where(|view| view.packages.contains(&package));
    }

    pub(super) fn drop_where(&mut self, is_outdated: impl Fn(&Deployed) -> bool) {
        self.0.get_mut().drop_where(|view| is_outdated(&view.deployed));
    }

    fn find(&self, caller: &str, name: &FullName, via: &Opened, of: &Deployed) -> Arc<Deployed> {
        let packages = [via.named.revision, via.provider.revision];
        let mut table = self.0.lock();
        let is_wanted =
            |view: &&View| view.packages == packages && view.deployed.source.namespace == caller;
        if let Some(view) = table.by_action.get(&of.revision).into_iter().flatten().find(is_wanted)
        {
            return Arc::clone(&view.deployed);
        }
        table.added += 1;
        if table.added > MAX_VIEWS {
            table.drop_where(|view| Arc::strong_count(&view.deployed) == 1);
            table.added = 0;
        }
        let route = Route {
            namespace: caller,
            name: &if name.namespace == caller { name.name.clone() } else { name.to_string() },
            binding: via.named.binding.as_ref().map(|_| via.named.header.full_name()),
            inherited: via.parameters(),
        };
        let deployed = Arc::new(Deployed::by_route(of.action.clone(), of.revision, route));
        let view = View { deployed: Arc::clone(&deployed), packages };
        table.by_action.entry(of.revision).or_default().push(view);
        deployed
    }
}

impl Contents {
    /// Whether another namespace's private package exists is not revealed.
    fn package(&self, caller: &str, name: FullName) -> Result<Arc<Stored<Package>>, Unresolved> {
        match self.get::<Package>(&name.namespace, &name.name) {
            Some(package) if package.is_open_to(caller) => Ok(Arc::clone(package)),
            None if name.namespace == caller => Err(Unresolved::NoPackage(name)),
            _ => Err(Unresolved::Forbidden(name)),
        }
    }

    fn open(&self, caller: &str, package: FullName) -> Result<Opened, Unresolved> {
        let named = self.package(caller, package)?;
        let provider = match &named.binding {
            Some(target) => self.package(caller, target.clone())?,
            None => Arc::clone(&named),
        };
        Ok(Opened { named, provider })
    }
}

impl Catalog {
    pub fn open_package(&self, caller: &str, package: FullName) -> Result<Opened, Unresolved> {
        self.contents.read().open(caller, package)
    }

    /// The action as the namespace `caller` runs it.
    pub fn resolve(&self, caller: &str, name: &FullName) -> Result<Arc<Deployed>, Unresolved> {
        self.resolve_in(caller, &name.namespace, &name.name)
    }

    pub fn resolve_in(
        &self,
        caller: &str,
        namespace: &str,
        name: &str,
    ) -> Result<Arc<Deployed>, Unresolved> {
        let contents = self.contents.read();
        let full_name = || FullName::new(namespace, name);
        let stored = |namespace: &str, name: &str| {
            let found = contents.spaces.get(namespace).and_then(|space| space.actions.get(name));
            found.ok_or_else(|| Unresolved::NoAction(full_name()))
        };
        match name.split_once('/') {
            None if namespace == caller => stored(namespace, name).cloned(),
            None => Err(Unresolved::Forbidden(full_name())),
            Some((package, action)) => {
                let opened = contents.open(caller, FullName::new(namespace, package))?;
                let provider = &opened.provider.header;
                let found = stored(&provider.namespace, &format!("{}/{action}", provider.name))?;
                Ok(contents.views.find(caller, &full_name(), &opened, found))
            }
        }
    }
}

impl Resolver for Catalog {
    fn resolve(&self, caller: &str, name: &FullName) -> Result<Arc<Deployed>, Unresolved> {
        Catalog::resolve(self, caller, name)
    }
}
