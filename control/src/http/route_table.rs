//! Every authenticated route of the API, with the right that the route requires.

use std::sync::Arc;

use utoipa_axum::router::UtoipaMethodRouter;
use utoipa_axum::routes;

use super::routes::{
    access, approvals, backups, files, hosts, images, lifecycle, log, plugins, policies, previews, programs,
    sandboxes, secrets, ssh, system,
};
use super::rule::Rule;
use crate::auth::rights::Right::{
    Administer, Operate, Policies, Quarantine, Read, ReadAllTenants, Sandboxes,
};
use crate::leader::Leader;

pub(super) fn all() -> Vec<(Rule, UtoipaMethodRouter<Arc<Leader>>)> {
    vec![
        (Rule::read(Read), routes!(access::get_own_key)),
        (Rule::read(Administer), routes!(access::list_api_keys)),
        (Rule::change(Administer).audits_response(), routes!(access::create_api_key)),
        (Rule::cleanup(Administer).urgent(), routes!(access::revoke_api_key)),
        (Rule::read(Read), routes!(access::list_tenants)),
        (Rule::change(Operate), routes!(access::change_quota)),
        (Rule::cleanup(Operate).urgent(), routes!(access::delete_tenant)),
        (Rule::read(Administer), routes!(access::read_audit)),
        (Rule::read(Read), routes!(approvals::list_approvals)),
        (Rule::read(Read), routes!(approvals::get_approval)),
        (Rule::read(Policies), routes!(approvals::read_approval_body)),
        (Rule::read(Read), routes!(approvals::get_approval_rule)),
        (Rule::change(Policies), routes!(approvals::approve)),
        (Rule::cleanup(Policies), routes!(approvals::reject)),
        (Rule::read(Read), routes!(approvals::list_grants)),
        (Rule::cleanup(Policies).urgent(), routes!(approvals::revoke_grant)),
        // A backup changes nothing, but is audited because it holds every secret.
        (Rule::change(Operate).covers_all_tenants(), routes!(backups::back_up)),
        (Rule::change(Operate).covers_all_tenants(), routes!(backups::restore)),
        (Rule::read(Operate), routes!(backups::get_recovery_key)),
        (Rule::change(Operate), routes!(backups::set_recovery_key)),
        (Rule::read(Sandboxes), routes!(files::read_file)),
        (Rule::change(Sandboxes), routes!(files::write_file)),
        (Rule::cleanup(Sandboxes), routes!(files::delete_file)),
        (Rule::read(Sandboxes), routes!(files::stat_file)),
        (Rule::read(Sandboxes), routes!(files::list_files)),
        (Rule::change(Sandboxes), routes!(files::create_folder)),
        (Rule::change(Sandboxes), routes!(files::move_file)),
        (Rule::read(Sandboxes), routes!(files::watch_files)),
        (Rule::read(Sandboxes), routes!(files::read_archive)),
        (Rule::change(Sandboxes), routes!(files::write_archive)),
        (Rule::read(ReadAllTenants), routes!(hosts::list_hosts)),
        (Rule::change(Operate).audits_response(), routes!(hosts::invite_host)),
        (Rule::change(Operate), routes!(hosts::change_host)),
        (Rule::cleanup(Operate).urgent(), routes!(hosts::remove_host)),
        (Rule::change(Operate), routes!(hosts::drain_host)),
        (Rule::read(Read), routes!(images::list_images)),
        (Rule::change(Sandboxes).audits_response(), routes!(images::add_image)),
        (Rule::cleanup(Sandboxes), routes!(images::delete_image)),
        (Rule::read(Read), routes!(images::list_image_pulls)),
        (Rule::cleanup(Sandboxes), routes!(lifecycle::set_state)),
        (Rule::change(Sandboxes), routes!(lifecycle::take_lease)),
        (Rule::cleanup(Sandboxes), routes!(lifecycle::end_lease)),
        (Rule::read(Read), routes!(lifecycle::read_events)),
        (Rule::cleanup(Quarantine).audits_response().urgent(), routes!(lifecycle::quarantine)),
        (Rule::cleanup(Policies).audits_response(), routes!(lifecycle::release)),
        (Rule::change(Sandboxes), routes!(lifecycle::move_sandbox)),
        (Rule::change(Sandboxes), routes!(lifecycle::archive_sandbox)),
        (Rule::read(Read), routes!(log::read_log)),
        (Rule::read(Read), routes!(log::list_usage)),
        (Rule::read(Read), routes!(log::get_remedy)),
        (Rule::read(Read), routes!(plugins::list_plugins)),
        (Rule::change(Policies), routes!(plugins::add_plugin)),
        (Rule::cleanup(Policies), routes!(plugins::delete_plugin)),
        (Rule::read(Read), routes!(policies::list_policies)),
        (Rule::change(Policies).audits_response(), routes!(policies::apply_policy)),
        (Rule::read(Read), routes!(policies::get_policy)),
        (Rule::cleanup(Policies), routes!(policies::delete_policy)),
        (Rule::read(Read), routes!(policies::list_revisions)),
        (Rule::read(Read), routes!(policies::get_revision)),
        (Rule::change(Policies), routes!(policies::roll_back)),
        (Rule::read(Read), routes!(policies::get_ceiling)),
        (Rule::change(Operate), routes!(policies::set_ceiling)),
        (Rule::read(Policies), routes!(policies::dry_run)),
        (Rule::read(Read), routes!(policies::explain)),
        (Rule::read(Read), routes!(policies::learn)),
        (Rule::change(Policies), routes!(policies::add_rules)),
        (Rule::read(Read), routes!(previews::list_tokens)),
        (Rule::change(Sandboxes), routes!(previews::create_token)),
        (Rule::cleanup(Sandboxes).urgent(), routes!(previews::revoke_tokens)),
        (Rule::cleanup(Sandboxes).urgent(), routes!(previews::revoke_token)),
        (Rule::read(Read), routes!(previews::list_ports)),
        (Rule::read(Read), routes!(previews::get_port)),
        (Rule::change(Sandboxes), routes!(previews::change_port)),
        (Rule::read(Read), routes!(previews::list_requests)),
        (Rule::read(Read), routes!(previews::get_domain_proof)),
        (Rule::cleanup(Sandboxes).without_body_timeout(), routes!(programs::exec)),
        (Rule::read(Sandboxes), routes!(programs::read_command_output)),
        (Rule::cleanup(Sandboxes), routes!(programs::start_process)),
        (Rule::read(Sandboxes), routes!(programs::list_processes)),
        (Rule::read(Sandboxes), routes!(programs::get_process)),
        (Rule::cleanup(Sandboxes), routes!(programs::kill_process)),
        (Rule::read(Sandboxes), routes!(programs::read_process_output)),
        (Rule::cleanup(Sandboxes).without_body_timeout(), routes!(programs::attach_to_process)),
        (Rule::read(Read), routes!(sandboxes::list_sandboxes)),
        (Rule::change(Sandboxes).audits_response(), routes!(sandboxes::create_sandbox)),
        (Rule::read(Read), routes!(sandboxes::get_sandbox)),
        (Rule::change(Sandboxes), routes!(sandboxes::change_sandbox)),
        (Rule::cleanup(Sandboxes).urgent(), routes!(sandboxes::delete_sandbox)),
        (Rule::read(Read), routes!(sandboxes::get_slot)),
        (Rule::read(Sandboxes), routes!(sandboxes::list_refused_changes)),
        (Rule::change(Sandboxes).audits_response(), routes!(sandboxes::fork)),
        (Rule::read(Read), routes!(sandboxes::list_snapshots)),
        (Rule::change(Sandboxes).audits_response(), routes!(sandboxes::create_snapshot)),
        (Rule::cleanup(Sandboxes), routes!(sandboxes::delete_snapshot)),
        (Rule::read(Read), routes!(sandboxes::count_by_state)),
        (Rule::read(Read), routes!(secrets::list_secrets)),
        (Rule::change(Policies), routes!(secrets::set_secret)),
        (Rule::cleanup(Policies).urgent(), routes!(secrets::delete_secret)),
        (Rule::change(Operate).audits_response(), routes!(secrets::rotate_master_key)),
        (Rule::read(Read), routes!(ssh::get_host_key)),
        (Rule::read(Read), routes!(ssh::list_keys)),
        (Rule::change(Sandboxes), routes!(ssh::add_key)),
        (Rule::cleanup(Sandboxes).urgent(), routes!(ssh::remove_key)),
        (Rule::read(Read), routes!(system::get_status)),
        (Rule::read(Read), routes!(system::get_root_certificate)),
        (Rule::change(Operate).audits_response(), routes!(system::rotate_root_certificate)),
        (Rule::read(ReadAllTenants), routes!(system::list_certificates)),
        (Rule::read(ReadAllTenants), routes!(system::list_signing_keys)),
        (Rule::change(Operate).audits_response(), routes!(system::rotate_signing_key)),
        (Rule::read(Operate), routes!(system::get_hook_secret)),
        (Rule::read(ReadAllTenants), routes!(system::get_metrics)),
        (Rule::read(ReadAllTenants), routes!(system::get_stats)),
    ]
}

#[cfg(test)]
mod tests {
    use porthole_config::Name;
    use porthole_config::key_role::KeyRole;

    use super::super::rule::Effect;
    use crate::store::ApiKeyRow;

    /// In the expected table, `*` marks a role whose key must not be confined to a tenant.
    #[test]
    fn each_route_admits_the_expected_keys() {
        let mut lines = Vec::new();
        for (rule, (_, paths, _)) in super::all() {
            let name = Name::default_tenant;
            let admits = |role, tenant| rule.right.is_held_by(&ApiKeyRow::new(name(), role, tenant));
            let roles = [KeyRole::Admin, KeyRole::Policy, KeyRole::Sandboxes, KeyRole::ReadOnly];
            let roles = roles.into_iter().filter(|role| admits(*role, None));
            let roles =
                roles.map(|role| format!("{role}{}", if admits(role, Some(name())) { "" } else { "*" }));
            let roles = Vec::from_iter(roles).join(" ");
            let effect = match rule.effect {
                Effect::Read => "read",
                Effect::Change => "change",
                Effect::Cleanup => "cleanup",
            };
            for (path, item) in serde_json::json!(paths).as_object().unwrap() {
                let methods = item.as_object().unwrap().keys();
                lines.extend(
                    methods.map(|method| format!("{path} {}: {roles}; {effect}", method.to_uppercase())),
                );
            }
        }
        lines.sort();
        assert_eq!(lines, Vec::from_iter(include_str!("expected_rights.txt").lines()));
    }
}
