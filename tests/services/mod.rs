//! `[[service]]` tables and token budgets, with the makers' own clients against mocks of their APIs.

mod github;
mod model_apis;
mod token_budgets;

use serde_json::{Value, json};

use crate::harness::*;
