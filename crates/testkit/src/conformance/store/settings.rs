use super::support::*;
use sendoff_core::SettingWrite;
use std::collections::BTreeMap;

pub(super) async fn settings_are_created_replaced_and_deleted(store: TestStore) -> RuleResult {
    store.put_setting("other", Some("kept")).await?;
    for value in [None, Some("é 'a'"), Some(""), None] {
        store.put_setting("name", value).await?;
        let expected = value.map(|value| ("name", value)).into_iter().chain([("other", "kept")]);
        let expected: BTreeMap<_, _> = expected.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        assert_eq!(store.list_settings("").await?, expected);
    }
    Ok(())
}

pub(super) async fn setting_prefix_is_matched_literally(store: TestStore) -> RuleResult {
    for name in ["a%_*", "a%_*:1", "a%_*\u{10ffff}!", "A%_*", "abcd", "xa%_*"] {
        store.put_setting(name, Some("1")).await?;
    }
    assert_eq!(Vec::from_iter(store.list_settings("a%_*").await?.into_keys()), ["a%_*", "a%_*:1", "a%_*\u{10ffff}!"]);
    assert_eq!(Vec::from_iter(store.list_settings("x").await?.into_keys()), ["xa%_*"]);
    assert!(store.list_settings("y").await?.is_empty());
    Ok(())
}

pub(super) async fn conditional_put_compares_the_current_value(store: TestStore) -> RuleResult {
    let values = [None, Some(""), Some("a"), Some("A")];
    for (current, expected) in values.into_iter().flat_map(|current| values.map(|expected| (current, expected))) {
        for new in [None, Some("a")] {
            store.put_setting("name", current).await?;
            let is_written = store.put_setting_if("name", expected, new).await?;
            assert_eq!(is_written, current == expected, "{current:?} to {new:?}, expecting {expected:?}");
            assert_eq!(store.get_setting("name").await?.as_deref(), if is_written { new } else { current });
        }
    }
    Ok(())
}

pub(super) async fn concurrent_conditional_puts_lose_no_update(store: TestStore) -> RuleResult {
    run_concurrently(&store, 4, |store, _| async move {
        let mut written_count = 0;
        while written_count < 5 {
            let current = store.get_setting("counter").await?;
            let next = current.clone().unwrap_or_default() + "|";
            written_count += usize::from(store.put_setting_if("counter", current.as_deref(), Some(&next)).await?);
        }
        Ok(store.put_setting("shared", Some("written")).await?)
    })
    .await?;
    assert_eq!(store.get_setting("counter").await?, Some("|".repeat(20)));
    assert_eq!(store.get_setting("shared").await?.as_deref(), Some("written"));
    assert_eq!(store.get_setting("count").await?, None);
    Ok(())
}

pub(super) async fn each_write_of_a_batch_is_its_own_compare_and_set(store: TestStore) -> RuleResult {
    assert!(store.put_settings_if(&[]).await?.is_empty());
    assert!(store.get_settings(&[]).await?.is_empty());
    let cases = [
        (SettingWrite::new("z", None, Some("1")), true),
        (SettingWrite::new("a", Some("1"), Some("2")), false),
        (SettingWrite::new("z", None, Some("2")), false),
        (SettingWrite::new("z", Some("1"), Some("")), true),
        (SettingWrite::new("m", None, Some("1")), true),
        (SettingWrite::new("m", Some("1"), None), true),
        (SettingWrite::new("a", None, None), true),
        (SettingWrite::new("other", None, Some("1")), true),
    ];
    let (writes, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    assert_eq!(store.put_settings_if(&writes).await?, expected);
    let settings = store.get_settings(&["z", "a", "m", "z", "o"].map(str::to_owned)).await?;
    assert_eq!(settings, BTreeMap::from([("z".to_owned(), String::new())]));
    Ok(())
}

pub(super) async fn concurrent_batches_in_any_order_lose_no_update(store: TestStore) -> RuleResult {
    run_concurrently(&store, 4, |store, task_index| async move {
        let mut names = Vec::from_iter((0..40).map(|index| format!("counter:{index}")));
        names.rotate_left(task_index * 10);
        while !names.is_empty() {
            let current = store.get_settings(&names).await?;
            let build_increment = |name: &String| {
                let expected = current.get(name).map(String::as_str);
                SettingWrite::new(name, expected, Some(&format!("{}|", expected.unwrap_or_default())))
            };
            let results = store.put_settings_if(&Vec::from_iter(names.iter().map(build_increment))).await?;
            names =
                names.into_iter().zip(results).filter(|(_, is_written)| !is_written).map(|(name, _)| name).collect();
        }
        Ok(())
    })
    .await?;
    assert_eq!(Vec::from_iter(store.list_settings("counter:").await?.into_values()), ["||||"; 40]);
    Ok(())
}
