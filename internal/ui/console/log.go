package console

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/base/human"
)

// Logger returns a logger in the format "text" or "json".
func (c *Console) Logger(format string) *slog.Logger {
	if format == "json" {
		return slog.New(slog.NewJSONHandler(os.Stderr, nil))
	}
	return slog.New(lineHandler{console: c})
}

// lineHandler writes a record as a sentence, with its attributes in brackets.
type lineHandler struct {
	console *Console
	attrs   []slog.Attr
}

func (h lineHandler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelInfo
}
func (h lineHandler) WithGroup(string) slog.Handler { return h }

func (h lineHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return lineHandler{h.console, slices.Concat(h.attrs, attrs)}
}

func (h lineHandler) Handle(_ context.Context, record slog.Record) error {
	line := record.Message
	if record.Level >= slog.LevelWarn {
		line = "warning: " + line
	}
	var details []string
	for _, attr := range slices.AppendSeq(slices.Clone(h.attrs), record.Attrs) {
		details = append(details, attr.Key+": "+attr.Value.String())
	}
	if len(details) > 0 {
		line += " [" + strings.Join(details, "; ") + "]"
	}
	h.console.print(human.Text(line))
	return nil
}
