//! Which namespace a client belongs to. No client's credentials ever reach Redis.

use std::pin::Pin;
use std::rc::Rc;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use crate::service::Service;
use crate::tenant::{ClientHandle, Tenant};
use crate::tokens;

pub(super) const DEFAULT_USER: &[u8] = b"default";
/// How long a client has to authenticate.
const LOGIN_TIME: Duration = Duration::from_secs(10);
/// Until then, the limit on one request, and on the replies that the client has not read.
const MAX_UNAUTHENTICATED_BYTES: usize = 4 << 10;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum LoginError {
    #[error("WRONGPASS invalid username-password pair or user is disabled.")]
    WrongPassword,
    #[error("ERR send RESET before changing to another namespace")]
    OtherNamespace,
    #[error("ERR max number of clients reached")]
    TooManyClients,
}

pub(super) struct Login {
    pub(super) service: Rc<Service>,
    id: u64,
    pub(super) handle: Rc<ClientHandle>,
    /// None until the client has authenticated.
    pub(super) tenant: Option<Rc<Tenant>>,
    /// The id of the action that the password named.
    pub(super) action: Option<u64>,
    /// When the client is closed if it has not authenticated.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl Login {
    pub(super) fn new(service: Rc<Service>, id: u64) -> Self {
        let mut login =
            Self { service, id, handle: Rc::default(), tenant: None, action: None, deadline: None };
        login.log_out();
        login
    }

    pub(super) fn log_out(&mut self) {
        self.service.admission.remove(self.id, self.tenant.take().as_deref());
        self.service.admission.add_unauthenticated(self.id, &self.handle);
        self.deadline = Some(Box::pin(sleep(LOGIN_TIME)));
    }

    pub(super) fn authenticate(&mut self, user: &[u8], password: &[u8]) -> Result<(), LoginError> {
        let (token, action) = tokens::unlabelled(password);
        self.action = action;
        let tenant = self.service.tokens.namespace(token).map(|name| self.service.tenant(name));
        let tenant = tenant.filter(|_| user == DEFAULT_USER).ok_or(LoginError::WrongPassword)?;
        match &self.tenant {
            Some(own) if Rc::ptr_eq(own, &tenant) => Ok(()),
            Some(_) => Err(LoginError::OtherNamespace),
            None if self.service.admission.admit(self.id, &self.handle, &tenant) => {
                self.tenant = Some(tenant);
                self.deadline = None;
                Ok(())
            }
            None => Err(LoginError::TooManyClients),
        }
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        self.tenant.as_ref().map(|tenant| tenant.namespace.as_str())
    }

    pub(super) fn max_request_bytes(&self) -> usize {
        match self.tenant {
            Some(_) => self.service.backend.settings.max_request_bytes(),
            None => MAX_UNAUTHENTICATED_BYTES,
        }
    }

    /// Charges `held_bytes` to the namespace, and returns whether the client has been evicted.
    pub(super) fn must_close(
        &mut self,
        held_bytes: usize,
        reply_bytes: usize,
        context: &mut Context<'_>,
    ) -> bool {
        if let Some(tenant) = &self.tenant {
            let budget_bytes = self.service.backend.settings.max_buffered_bytes();
            tenant.account(&self.handle, held_bytes, budget_bytes);
        } else if reply_bytes > MAX_UNAUTHENTICATED_BYTES
            || self.deadline.as_mut().is_some_and(|end| end.as_mut().poll(context).is_ready())
        {
            self.handle.is_evicted.set(true);
        }
        self.handle.is_evicted.get()
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        self.service.admission.remove(self.id, self.tenant.as_deref());
    }
}
