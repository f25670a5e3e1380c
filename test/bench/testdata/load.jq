range($repeats)
| [range(15000) | {id: ., name: "user \(.)", tags: ["a\(. % 7)", "b\(. % 13)"]}]
| tojson | fromjson | group_by(.tags[1]) | map({tag: .[0].tags[1], names: (map(.name) | sort | length)})
