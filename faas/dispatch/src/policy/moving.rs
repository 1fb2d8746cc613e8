//! Takes handlers from state to state.

use manx_types::CoreId;

use super::{Decision, HandlerId, Policy, State};

impl Policy {
    pub(super) fn run(&mut self, id: HandlerId) {
        let core = self.occupy(id);
        self.decisions.push(Decision::Run { handler: id, core, must_steer: self.must_steer(id) });
    }

    pub(super) fn occupy(&mut self, id: HandlerId) -> CoreId {
        let (core, placement) = self.choose_placement(id);
        self.handler_mut(id).placement = placement;
        self.set_state(id, State::Running(core));
        core
    }

    pub(super) fn recall_followers(&mut self, id: HandlerId) {
        if self.handlers[&id].calls.len() > 1 {
            self.decisions.push(Decision::Recall { handler: id });
        }
    }

    /// The one place where a handler changes state, so that every list and count follows.
    pub(super) fn set_state(&mut self, id: HandlerId, state: State) {
        let now = self.now;
        let handler = self.handlers.get_mut(&id).expect("lists hold only live handlers");
        let pool_id = handler.pool;
        let pool = self.pools.get_mut(&pool_id).expect("a pool outlives its handlers");
        pool.accrue(now);
        let delay = pool.delays.leave(id, handler.delay, handler.state, now);
        handler.delay = pool.delays.enter(id, delay, state, now);
        match std::mem::replace(&mut handler.state, state) {
            State::Idle => remove_latest(&mut pool.idle, id),
            State::Blocked => pool.blocked -= 1,
            State::Held(ticket) => _ = pool.held.remove(&(ticket, id)),
            State::Running(core) => {
                remove_latest(&mut pool.running, id);
                remove_latest(&mut self.running, id);
                self.cores.leave(core, id);
            }
        }
        handler.since = now;
        match state {
            State::Idle => pool.idle.push(id),
            State::Blocked => pool.blocked += 1,
            State::Held(ticket) => {
                pool.held.insert((ticket, id));
                self.want(pool_id);
            }
            State::Running(core) => {
                handler.last_core = Some(core);
                pool.running.push(id);
                self.running.push(id);
                self.cores.enter(core, id);
                self.forget_shared_warmth(core);
            }
        }
    }
}

fn remove_latest(list: &mut Vec<HandlerId>, id: HandlerId) {
    if let Some(index) = list.iter().rposition(|&other| other == id) {
        list.remove(index);
    }
}
