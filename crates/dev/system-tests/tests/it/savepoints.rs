//! Savepoints in a unit of work.

use crate::support::*;

on!(every store => only_released_savepoints_reach_the_outermost_commit);
async fn only_released_savepoints_reach_the_outermost_commit(db: &Db) -> Result<()> {
    for routing in [Routing::BestEffort, Routing::Outbox] {
        let app = db.open_app(routing).await?;
        let mut unit = app.begin().await?;
        for step in "a ( b ( x undo ( c keep keep ( y ( z keep undo d ( e".split(' ') {
            match step {
                "(" => unit.savepoint().await?,
                "keep" => unit.release_savepoint().await?,
                "undo" => unit.rollback_savepoint().await?,
                label => {
                    record_effect(&mut unit, label).await?;
                    app.publish_on_commit(&mut unit, build_event(label)).await?;
                }
            }
        }
        assert_eq!([app.take_sent().await?, read_log_labels(&app).await?].concat(), NO_LABELS);
        unit.commit().await?;
        assert_eq!([app.take_sent().await?, read_log_labels(&app).await?].concat(), ["a", "b", "c", "d", "e"]);
    }
    assert_eq!(sorted(db.list_effects().await?).concat(), "aabbccddee");
    Ok(())
}

on!(every store => rolling_a_savepoint_back_recovers_from_a_failed_publish);
async fn rolling_a_savepoint_back_recovers_from_a_failed_publish(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    db.break_staging().await?;
    let mut unit = sendoff.begin().await?;
    record_effect(&mut unit, "kept").await?;
    unit.savepoint().await?;
    record_effect(&mut unit, "undone").await?;
    assert!(sendoff.publish_on_commit(&mut unit, build_event("undone")).await.is_err());
    unit.rollback_savepoint().await?;
    unit.commit().await?;
    assert_eq!(sorted(db.list_effects().await?), ["kept"]);
    Ok(())
}

on!(every store => closing_no_savepoint_is_an_error_that_changes_nothing);
async fn closing_no_savepoint_is_an_error_that_changes_nothing(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let mut unit = sendoff.begin().await?;
    sendoff.publish_on_commit(&mut unit, build_event("kept")).await?;
    assert_eq!(unit.release_savepoint().await.unwrap_err().to_string(), "no savepoint is open");
    assert_eq!(unit.rollback_savepoint().await.unwrap_err().to_string(), "no savepoint is open");
    unit.commit().await?;
    assert_eq!(read_log_labels(&sendoff).await?, ["kept"]);
    Ok(())
}
