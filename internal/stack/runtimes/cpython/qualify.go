package cpython

import (
	"io"
	"path"
	"regexp"
	"strings"
)

const maxSourceBytes = 4 << 20

// source is the lines of one file.
type source struct {
	path  string
	lines []string
}

// qualify finds the classes and functions around a function of 3.10, whose code has only its own
// name. They come from the source file, if that still has the function in its place.
func (r *reader) qualify(c *code) string {
	if !path.IsAbs(c.file) || c.name == "<module>" {
		return c.name
	}
	if r.source.path != c.file || r.source.lines == nil {
		r.source = source{path: c.file}
		if file, err := r.process.Open(c.file); err == nil {
			text, _ := io.ReadAll(io.LimitReader(file, maxSourceBytes)) // what is missing matches no function
			r.source.lines = strings.Split(string(text), "\n")
			file.Close()
		}
	}
	return qualifiedName(r.source.lines, c.name, c.firstLine)
}

var definition = regexp.MustCompile(`^(class|def|async\s+def)\s+([\pL\pN_]+)`)

// scope is a statement that the lines after it may be indented under.
type scope struct {
	indent int
	prefix string
}

func qualifiedName(lines []string, name string, firstLine int) string {
	scopes := []scope{{indent: -1}}
	var lexer lexer
	for i, line := range lines {
		text := strings.TrimLeft(line, " \t\f\r\ufeff")
		if lexer.atStatement() && text != "" && text[0] != '#' {
			indent := len(line) - len(text)
			for scopes[len(scopes)-1].indent >= indent {
				scopes = scopes[:len(scopes)-1]
			}
			prefix, match := scopes[len(scopes)-1].prefix, definition.FindStringSubmatch(text)
			// A function's first line is that of its first decorator.
			if i+1 >= firstLine && text[0] != '@' {
				if match != nil && match[2] == name {
					return prefix + name
				}
				break
			}
			if match != nil && match[1] == "class" {
				scopes = append(scopes, scope{indent, prefix + match[2] + "."})
			} else if match != nil {
				scopes = append(scopes, scope{indent, prefix + match[2] + ".<locals>."})
			}
		}
		lexer.scan(line)
	}
	return name
}

// lexer knows enough to tell the lines that start a statement.
type lexer struct {
	quote     string
	brackets  int
	continued bool
}

func (l *lexer) atStatement() bool { return l.quote == "" && l.brackets <= 0 && !l.continued }

func (l *lexer) scan(line string) {
	line, l.continued = strings.TrimSuffix(line, "\r"), false
	for at := 0; at < len(line); at++ {
		switch c := line[at]; {
		case c == '\\':
			at++
			l.continued = at == len(line)
		case l.quote != "":
			if strings.HasPrefix(line[at:], l.quote) {
				at, l.quote = at+len(l.quote)-1, ""
			}
		case c == '#':
			return
		case c == '"' || c == '\'':
			if l.quote = strings.Repeat(string(c), 3); !strings.HasPrefix(line[at:], l.quote) {
				l.quote = string(c)
			}
			at += len(l.quote) - 1
		case c == '(' || c == '[' || c == '{':
			l.brackets++
		case c == ')' || c == ']' || c == '}':
			l.brackets--
		}
	}
}
