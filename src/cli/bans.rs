//! The `bans` commands.

use anyhow::Result;

use super::args::BanCommand;
use super::context::CommandContext;
use super::output::{Output, format_timestamp};

pub(super) async fn run_command(context: &CommandContext, command: BanCommand, out: &mut Output) -> Result<()> {
    let service = context.create_ban_service(context.load_bans().await?);
    match command {
        BanCommand::List => out.print_list(
            &service.list_bans(),
            ["kind", "target", "since", "until", "source", "reason"],
            "There are no active bans.",
            |ban| {
                let source = if ban.automatic { "automatic" } else { "manual" };
                [
                    ban.kind.into(),
                    ban.target.clone(),
                    format_timestamp(ban.since),
                    ban.until.map_or("forever".into(), format_timestamp),
                    source.into(),
                    ban.reason.clone(),
                ]
            },
        ),
        BanCommand::Add(new_ban) => {
            let ban = service.add_ban(new_ban).await?;
            let until = ban.until.map_or("permanently".into(), |until| format!("until {}", format_timestamp(until)));
            out.print_json_or_text(&ban, format_args!("Banned the {} {} {until}.", ban.kind, ban.target))
        }
        BanCommand::Remove { target } => {
            let ban = service.remove_ban(&target).await?;
            out.print_json_or_text(&ban, format_args!("Removed the ban of the {} {}.", ban.kind, ban.target))
        }
    }
}
